"""What the tasks on graphs share."""

import copy
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from fedtd_fast import cache, memory, seeds
from fedtd_fast.attacks.base import Attack, AttackSetup, GraphAttack
from fedtd_fast.attacks.victims import choose
from fedtd_fast.config import Config
from fedtd_fast.data.client_graphs import ClientGraphs, GraphFederation, Role
from fedtd_fast.data.derived import derived
from fedtd_fast.defenses.base import Needs, ReferenceData
from fedtd_fast.defenses.chain import Chain
from fedtd_fast.errors import InputError
from fedtd_fast.evaluation.scores import Scores
from fedtd_fast.models.graph_net import GraphNet
from fedtd_fast.models.guards import Run
from fedtd_fast.models.own_graph_net import Net, OwnGraphNet
from fedtd_fast.ops import ragged
from fedtd_fast.ops.objectives import ClassWeights, term_of
from fedtd_fast.tasks.graphs import choices, reference_data
from fedtd_fast.tasks.graphs.scoring import GraphScorer, Predict, validation_as_test
from fedtd_fast.tasks.task import ModelsOf, Task
from fedtd_fast.training.graphs.shared_moments import WithFusedMoments
from fedtd_fast.training.phases import Hooks
from fedtd_fast.training.settings import TrainSettings
from fedtd_fast.training.trainer import Trainer


@dataclass(kw_only=True)
class GraphSettings(TrainSettings):
    """AdamW is the default because under Adam's L2 decay the many clients that lack a feature erase its weights."""

    upload: Literal["last", "best"] = "last"
    """The `last` step, or the earliest with the `best` validation accuracy. With no validation data, the last."""


class GraphTask(Task):
    default_model: ClassVar[str]
    scorer_class: ClassVar[type[GraphScorer]] = GraphScorer

    clients: ClientGraphs
    module: Net

    def __init__(self, config: Config, data: GraphFederation, defense: Chain, device: torch.device) -> None:
        super().__init__(config, defense)
        defaults = self.defaults(config, "model")
        module, name, model_settings = choices.choose_module(config, data, defense, self.default_model, defaults)
        self.adopt(module.to(device), name, model_settings, data.classes, module.outputs)
        self._by_client = data.average_over_clients
        self._row_length = data.settings.get("data.row_length", 0)
        self._with_test = data.clients.to(device)
        self.clients = self._without_test(self._with_test)
        self.notes += choices.vet(module, defense, self.clients) if isinstance(module, OwnGraphNet) else ()
        self._feature_names = data.feature_names
        self._hooks = [name for stage in defense.stages for name in Hooks.names_of(stage)]
        self.trainer, self.engine_reason = choices.choose_trainer(
            config, self.module, self.layout, self._for_trials(), defense, self._hooks
        )

    def _without_test(self, clients: ClientGraphs) -> ClientGraphs:
        return clients.without_test()

    def _scaled(self, clients: ClientGraphs) -> ClientGraphs:
        """The data are scaled as they are dealt. Triggers must be scaled too, as a saved model would scale them, or an
        attacker could outshout every real node."""
        return _with_row_length(clients, self._row_length) if self._row_length else clients

    def _for_trials(self) -> ClientGraphs:
        """The data on which a user's module must train alike in the loop and in a batch."""
        return self.clients

    def arm(self, attack: Attack | None, attackers: Tensor) -> None:
        if attack and attack.has_target and not isinstance(attack, GraphAttack):
            raise InputError(f"an attack on graphs must subclass GraphAttack, but {type(attack).__name__} does not.")
        self._prepare(attack, attackers)
        self._scorer = self.scorer_class(self._with_test, self._attack, attackers, self._by_client)

    def _prepare(self, attack: Any, attackers: Tensor) -> None:
        self._attack, self._attackers = attack if attack and attack.has_target else None, attackers
        if attack:
            module, classes = copy.deepcopy(self.module), self.layout.classes
            known = self.clients, attackers, classes, module, self.layout, self.config.seed
            predict = self._undefended if attack.knowledge == "own" else self._defended
            test_rows = self._with_test.ptr.diff() - self.clients.ptr.diff()
            attack.prepare(AttackSetup(*known, predict=predict, test_rows=test_rows))

    def trainer_with(self, hooks: Sequence[str]) -> tuple[Trainer, str]:
        arguments = self.config, self.module, self.layout, self._for_trials(), self.defense, [*self._hooks, *hooks]
        trainer, reason = choices.choose_trainer(*arguments)
        if self.trainer.name == "native" != trainer.name and isinstance(self.module, GraphNet):
            return WithFusedMoments(trainer, self.module.network), reason
        return trainer, reason

    def poisoned(self, round: int, attackers: Tensor | None) -> ClientGraphs:
        if self._attack is None or attackers is None:
            return self.clients
        return self._scaled(self._attack.poison(round, self.model))

    def as_trained(self, clients: ClientGraphs) -> ClientGraphs:
        return self.defense.training_graphs(clients)

    def attackers_starts(self, models: Tensor, mine: Tensor) -> Tensor:
        return self._attack.starting_models(models, mine) if self._attack else models

    def sizes(self, clients: ClientGraphs) -> Tensor:
        return ragged.count(clients.has_role(Role.TRAIN), clients.ptr)

    def resampled(self, clients: Any, whole: int) -> ClientGraphs:
        """Half of the training rows lose their role. The graph stays whole."""
        luck = torch.rand(len(clients.roles), generator=seeds.torch_rng(self.config.seed, "resampled"))
        halves = self.sizes(clients) // 2
        halves[:whole] = 0
        dropped = choose(clients, clients.has_role(Role.TRAIN), halves, luck.to(clients.device))
        return replace(clients, roles=clients.roles.index_fill(0, dropped, Role.UNUSED))

    def identity(self) -> Any:
        clients, graph = self.clients, self.clients.graph
        parts = graph.offsets, graph.neighbors, clients.ptr, clients.labels, clients.roles
        return cache.digest(*parts, *(part for part in vars(clients.features).values() if isinstance(part, Tensor)))

    def evaluate(self, model: Tensor, models_of: ModelsOf | None = None) -> Scores:
        return self._score(self._scorer, model, self._all_models(model, models_of))

    def validate(self, model: Tensor, models_of: ModelsOf | None = None) -> Scores:
        scorer = self.scorer_class(validation_as_test(self.clients), self._attack, self._attackers, self._by_client)
        return self._score(scorer, model, self._all_models(model, models_of))

    def evaluate_untrained(self) -> Scores:
        """Without the defense's predictor, which has learned from the run."""
        run = functools.partial(self._run, self.untrained[None])
        return self._scorer.clean_scores(
            lambda graphs, owners: self._undefended(graphs, functools.partial(run, owners))
        )

    def attack_success_on_honest(self, model: Tensor, models_of: ModelsOf | None = None) -> float:
        return self._scorer.success_on_honest(model, self._predictor(self._all_models(model, models_of)))

    def _score(self, scorer: GraphScorer, model: Tensor, models: Tensor) -> Scores:
        return scorer.score(model, self._predictor(models))

    def _all_models(self, model: Tensor, models_of: ModelsOf | None) -> Tensor:
        """One for all clients, or one each."""
        if models_of is None:
            return model[None]
        memory.require(8 * len(self.clients) * len(model), "Scoring every client by a model of its own")
        return models_of(torch.arange(len(self.clients), device=model.device))

    def _predictor(self, models: Tensor) -> Predict:
        return lambda clients, owners: self._defended(clients, functools.partial(self._run, models, owners))

    def _run(self, models: Tensor, owners: Tensor, graphs: ClientGraphs) -> tuple[Tensor, Tensor]:
        ids, hidden = (
            torch.arange(len(graphs), device=graphs.device),
            Needs.HIDDEN_UNITS in self.defense.predictor.needs,
        )
        outputs = self.trainer.run(graphs, ids, models[owners] if len(models) > 1 else models, hidden=hidden)
        return outputs.logits, outputs.logits[:, :0] if outputs.hidden is None else outputs.hidden

    def _defended(self, clients: ClientGraphs, run: Run) -> Tensor:
        return self.defense.predictor.predict(self._scaled(clients), run)

    def _undefended(self, clients: ClientGraphs, run: Run) -> Tensor:
        return run(self._scaled(clients))[0]

    def label_counts(self) -> Tensor:
        train, classes = self.clients.has_role(Role.TRAIN), self.layout.classes
        cells = self.clients.owners()[train] * classes + self.clients.labels[train]
        return cells.bincount(minlength=len(self.clients) * classes).view(-1, classes)

    def root(self, size: int) -> ReferenceData:
        return self._reference(*reference_data.root_graph(self.clients, size, self.config.seed))

    def validator(self, client: int, per_class: int | None) -> ReferenceData:
        return self._reference(*reference_data.validator_graph(self.clients, client, per_class))

    def noise(self, count: int, draw: int) -> ReferenceData:
        return self._reference(*reference_data.noise_graph(self.clients, count, self.config.seed, draw))

    def _reference(self, graph: ClientGraphs, rows: Tensor) -> reference_data.ReferenceGraph:
        objective = term_of(self.plain.objective, ClassWeights)
        training = replace(self.plain, seed=seeds.key(self.config.seed, "server"), objective=objective)
        return reference_data.ReferenceGraph(self._scaled(graph), rows, self.trainer, training, self.complete)

    def export(self, model: Tensor) -> dict[str, Tensor]:
        module = copy.deepcopy(self.module).cpu()
        self.layout.load(module, model)
        if isinstance(module, GraphNet):
            return module.pyg_state()
        state = module.module.state_dict()
        return {name: value.clone(memory_format=torch.contiguous_format) for name, value in state.items()}


@derived
def _with_row_length(clients: ClientGraphs, length: float) -> ClientGraphs:
    return replace(clients, features=clients.features.with_length(length))
