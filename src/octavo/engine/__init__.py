"""The engine: `core` steps token ids through the model, `service` adds text and threads, `llm` is the public face."""
