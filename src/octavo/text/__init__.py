"""Between text and tokens: the tokenizer, chat templates, streamed decoding and stop strings."""
