"""A mixture of experts in the place of a layer's MLP."""

from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor

from octavo import arguments
from octavo.checkpoint.config import Config
from octavo.checkpoint.dummy import Normal
from octavo.checkpoint.weights import Source, Weights
from octavo.formats.activation import Activation, InputFormat
from octavo.layers.branch import Branch
from octavo.layers.experts import ExpertMatrices
from octavo.layers.linear import nbytes_of, read_joined
from octavo.layers.mlp import Mlp, require_silu
from octavo.layers.options import ModelOptions
from octavo.log import warn_once
from octavo.ops.moe import MAX_EXPERTS, MAX_TOP_K
from octavo.ops.moe.problem import Experts
from octavo.ops.moe.stages import apply_experts, input_format
from octavo.ops.moe_routing import arrange_router, route
from octavo.ops.moe_routing.problem import Router, Routing
from octavo.parallel import Sharding


class Moe:
    """A shared expert of the others' width and formats runs as one more of them. Any other is an MLP of its own.

    Ranks hold a slice of every expert, or whole experts and a slice of the shared one. One sum joins them.
    """

    router: Router
    experts: Experts
    input_format: InputFormat

    def __init__(
        self,
        weights: Weights,
        module: str,
        config: Config,
        options: ModelOptions,
        routing: Routing,
        *,
        bias: bool = False,
        shared: tuple[str, int] | None = None,
        limit: float | None = None,
        table: Source | None = None,
        branch: Branch | None = None,
    ) -> None:
        """`shared` is the name and the width of the shared expert, where `routing` has one.

        A `limit` clamps every expert's gate and up. A `table` has the experts of each token id. A shared
        expert that is an MLP of its own runs on the `branch`.
        """
        require_silu(config)
        _check(routing)
        self.routing, self.backend, hidden = routing, options.backend, config.hidden_size
        self.limit, self.table, self.branch = limit, table, branch
        self.gates = [weights.matrix(f"{module}.gate", routing.experts, hidden, schemes=())]
        if routing.shared == "gated":
            self.gates.append(weights.matrix(f"{module}.shared_expert_gate", 1, hidden, schemes=()))
        bias_name = f"{module}.gate.e_score_correction_bias"
        self.bias = weights.tensor(bias_name, (routing.experts,), Normal(0, 0)) if bias else None
        width = config.moe_intermediate_size
        self.matrices = ExpertMatrices(weights, f"{module}.experts", routing.experts, hidden, width)
        self.shared: Mlp | None = None
        sharding = options.sharding
        self.group, self.follows_first = sharding.group, sharding.size > 1 and bool(sharding.memory_bytes)
        by_expert = sharding.size > 1 and (sharding.expert_parallel or self._is_too_narrow(sharding.size))
        if shared:
            alone = replace(options, sharding=Sharding())
            mlp = Mlp(weights, f"{module}.{shared[0]}", config, alone, width=shared[1], limit=limit)
            apart = by_expert or options.adaptable
            if apart or not self.matrices.adopt(*(part.matrix for part in (*mlp.gate_up.parts, *mlp.down.parts))):
                self.shared = mlp
                mlp.share(sharding)
        self.own = sharding.experts(routing.experts) if by_expert else range(routing.experts)
        if by_expert:
            self.matrices.keep_experts(self.own)
        else:
            self.matrices.keep_width(sharding)

    def _is_too_narrow(self, ranks: int) -> bool:
        width, block = self.matrices.width, self.matrices.block
        if -(-width // block) >= ranks:
            return False
        lack = f"experts of width {width} have too few blocks of {block} for {ranks} ranks"
        if self.routing.experts < ranks:
            raise ValueError(f"{lack}, and there are only {self.routing.experts}; lower tensor_parallel_size")
        warn_once(f"{lack}, so each rank takes whole experts")
        return True

    def load(self) -> None:
        gates = [cast(Tensor, read_joined([gate])[0])[: gate.rows] for gate in self.gates]
        bias, table = (source.read() if source else None for source in (self.bias, self.table))
        self.router = arrange_router(self.routing, torch.cat(gates), bias, table)
        self.experts = replace(self.matrices.read(self.backend), limit=self.limit)
        self.input_format = input_format(self.experts, self.backend)
        if self.shared:
            self.shared.load()
            self.input_format |= self.shared.input_format

    @property
    def nbytes(self) -> int:
        shared = self.shared.nbytes if self.shared else 0
        return nbytes_of(self.router.weight, self.router.bias, self.router.table) + self.experts.nbytes + shared

    @property
    def expert_bytes(self) -> int:
        return self.experts.nbytes // len(self.experts)

    def __call__(self, x: Activation, token_ids: Tensor | None = None) -> Tensor:
        shared = None
        if self.shared:
            shared = self.branch.start(partial(self.shared, x), x.tokens) if self.branch else self.shared(x)
        weights, ids = route(x.require_plain(), self.router, token_ids, backend=self.backend)
        if self.follows_first:
            bits, ids = self.group.first(torch.stack((weights.view(torch.int32), ids)))
            weights, ids = bits.view(torch.float32).clone(), ids.clone()  # kernels are compiled for aligned inputs
        if self.own.start:
            ids = ids - self.own.start  # the other ranks' experts lie outside this one's, and add nothing
        join = self.branch.join if self.branch else None
        out = apply_experts(x, self.experts, weights, ids, shared=shared, await_shared=join, backend=self.backend)
        return self.group.sum(out)


def _check(routing: Routing) -> None:
    experts = arguments.integer("the config's number of experts", routing.experts, 1)
    groups, kept = routing.groups, routing.kept_groups
    if experts > MAX_EXPERTS:
        raise ValueError(f"a layer may have from 1 to {MAX_EXPERTS} experts, not {experts}")
    if not 0 < kept <= groups:
        raise ValueError(f"topk_group must be from 1 to n_group, {groups}, not {kept}")
    if experts % groups or (kept < groups and experts < 2 * groups):
        raise ValueError(f"n_group {groups} does not divide {experts} experts into groups of two or more")
    most = min(MAX_TOP_K, experts // groups * kept)
    if not 0 < routing.top_k <= most:
        raise ValueError(f"num_experts_per_tok must be from 1 to {most}, not {routing.top_k}")
