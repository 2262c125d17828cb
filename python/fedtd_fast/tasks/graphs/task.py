"""A round of classifying nodes or whole graphs."""

import copy
import functools
from dataclasses import replace

import torch
from torch import Tensor

from fedtd_fast import seeds, settings
from fedtd_fast.attacks.base import Attack, AttackSetup, GraphAttack
from fedtd_fast.config import Config
from fedtd_fast.data.client_graphs import ClientGraphs, GraphFederation, Role
from fedtd_fast.defenses.base import Defense, Local, Needs, Reports, Site
from fedtd_fast.engine.gatherer import Gatherer
from fedtd_fast.engine.graphs import client_memory
from fedtd_fast.engine.graphs.statistics import RunningStatistics
from fedtd_fast.engine.server import Upload
from fedtd_fast.errors import InputError
from fedtd_fast.evaluation.scores import Scores
from fedtd_fast.models.graph_net import GraphNet
from fedtd_fast.models.guards import Certificate, Run
from fedtd_fast.models.layout import Layout
from fedtd_fast.models.own_graph_net import OwnGraphNet
from fedtd_fast.ops import ragged
from fedtd_fast.ops.mirror import mirrored, on_host, taken
from fedtd_fast.ops.objectives import ClassWeights
from fedtd_fast.tasks.graphs import choices, sites
from fedtd_fast.tasks.graphs.row_length import RowScaler
from fedtd_fast.tasks.graphs.scoring import GraphScorer, validation_as_test
from fedtd_fast.tasks.task import Task
from fedtd_fast.training.step import LocalLoss
from fedtd_fast.training.trainer import Lesson, Outputs
from fedtd_fast.updates import Updates


class GraphTask(Task):
    def __init__(self, config: Config, data: GraphFederation, defense: Defense, device: torch.device) -> None:
        schedule, self.server_optimizer = choices.choose_schedule(config, data.kind)
        module, self.model_name, model_settings = choices.choose_module(config, data, defense)
        self._config, self._objective = config, functools.partial(self.server_optimizer.objective, defense)
        self._server_objective = ClassWeights() if self.server_optimizer.class_weights == "balanced" else None
        self.layout = Layout.of(module, data.classes)
        self.judged = self.layout.without_statistics()
        self.notes = tuple(choices.vet(module, defense)) if isinstance(module, OwnGraphNet) else ()
        self._module = module.to(device)
        self._statistics = RunningStatistics(self.layout, self.layout.flatten(self._module))
        self.trainer, self.engine_reason = choices.choose_trainer(config, self._module, self.layout, defense)
        self.engine = self.trainer.name
        self.settings = model_settings | settings.values_of(self.server_optimizer, "train")
        self.state, self.defense = {}, defense
        self._plain_lesson = Lesson(config.seed, 0, schedule)
        self._by_client = data.average_over_clients
        self._scaled = RowScaler(data.settings.get("data.row_length", 0))
        self._with_test = data.clients.to(device)
        self._clean = self._with_test.without_test()

    def arm(self, attack: Attack | None, attackers: Tensor) -> Tensor:
        if not isinstance(attack, GraphAttack | None):
            raise InputError(f"an attack on graphs must subclass GraphAttack, but {type(attack).__name__} does not.")
        self._attack, self._attackers = attack, attackers
        model = self.layout.flatten(self._module)
        if LocalLoss.of(attack) and self.engine == "native":
            choice = choices.choose_trainer(self._config, self._module, self.layout, self.defense, attack)
            self.trainer, self.engine_reason, self.engine = *choice, choice[0].name
        if self.defense.keeps_previous_model or (attack and attack.keeps_previous_model):
            self.state |= client_memory.room_for_previous(len(self._clean), model)
        self._untrained = model.clone()
        if attack:
            module, seed = copy.deepcopy(self._module), self._plain_lesson.seed
            classes, predict = self.layout.classes, self._defended
            attack.prepare(AttackSetup(self._clean, attackers, classes, module, self.layout, seed, predict=predict))
        self._scorer = GraphScorer(self._with_test, attack, attackers, self._by_client)
        return model

    def train(self, round: int, model: Tensor, ids: Tensor) -> Upload:
        attack = self._attack if self._attack and self._attack.is_active(round) else None
        clients = self._scaled(attack.poison(round, model)) if attack else self._clean
        weights = self._statistics.weights_of(model)
        models = self._models(weights, ids)
        if attack:
            mine = mirrored(torch.isin(on_host(ids), on_host(self._attackers)), ids.device)
        starts = attack.starting_models(models, mine) if attack else models
        gatherer = Gatherer(self.defense, attack, round, weights, mine if attack else None)
        seen = self.defense.training_graphs(clients)
        updates, outputs = self._train(seen, ids, starts, round, attack, gatherer)
        if self._reports_on_received:
            outputs = self.trainer.run(seen, ids, models, hidden=self._wants_hidden)
        reports = self._report(round, clients, ids, outputs)
        if attack and on_host(mine).any():

            def on_clean_data() -> Reports:
                liars = mine.nonzero().flatten()
                received = models.expand(len(ids), -1)[liars, : len(weights)]
                own = received if self._reports_on_received else received + updates.rows(liars)
                trained = self._statistics.complete(own)
                graphs = self.defense.training_graphs(self._clean)
                outputs = self.trainer.run(graphs, ids[liars], trained, hidden=self._wants_hidden)
                return self._report(round, self._clean, ids[liars], outputs)

            reports = attack.forge(round, reports, mine, on_clean_data)
            updates = gatherer.tampered(updates)
        # The clean counts: an attacker would not give itself away by counting its victims.
        return Upload(updates, taken(self._sizes, ids), reports, self._statistics.measured(), gatherer.folded)

    def _train(
        self, clients: ClientGraphs, ids: Tensor, models: Tensor, round: int, attack: Attack | None, gatherer: Gatherer
    ) -> tuple[Updates, Outputs | None]:
        losses = tuple(filter(None, (LocalLoss.of(self.defense), LocalLoss.of(attack, only=self._attackers))))
        lesson = replace(
            self._plain_lesson,
            round=round,
            objective=self._objective(),
            losses=losses,
            sent=self.defense.broadcast() if losses else {},
            outputs=Needs.REPORTS in self.defense.needs and not self._reports_on_received,
            hidden=self._wants_hidden,
        )
        lesson = client_memory.recalled(lesson, self.state, len(clients), self.trainer, ids, models)
        parts: list[Outputs] = []

        def train_some(some: slice) -> Updates:
            # A trainer keeps its plan while it is given the same tensor.
            chosen = ids if some == slice(0, len(ids)) else ids[some]
            starts = models[some] if len(models) > 1 else models
            updates, outputs = self.trainer.train(clients, chosen, starts, lesson)
            client_memory.keep_previous(self.state, chosen, starts, updates)
            parts.extend([outputs] if outputs else [])
            return self._statistics.withhold(updates)

        updates = gatherer.gather(train_some, self.trainer.update_bytes(clients, ids, models, lesson))
        return updates, Outputs.joined(parts) if parts else None

    def _report(self, round: int, clients: ClientGraphs, ids: Tensor, outputs: Outputs | None) -> Reports:
        return self.defense.report(Local(round, clients, ids, outputs.logits, outputs.hidden)) if outputs else {}

    def _models(self, weights: Tensor, ids: Tensor) -> Tensor:
        own = self.defense.client_models()
        return self._statistics.complete(weights[None] if own is None else own[ids])

    @property
    def _wants_hidden(self) -> bool:
        return Needs.HIDDEN_UNITS in self.defense.needs

    @property
    def _reports_on_received(self) -> bool:
        return Needs.RECEIVED_OUTPUTS in self.defense.needs

    @functools.cached_property
    def _sizes(self) -> Tensor:
        return ragged.count(self._clean.has_role(Role.TRAIN), self._clean.ptr)

    def evaluate(self, model: Tensor) -> Scores:
        return self._score(self._scorer, model)

    def validate(self, model: Tensor) -> Scores:
        scorer = GraphScorer(validation_as_test(self._clean), self._attack, self._attackers, self._by_client)
        return self._score(scorer, model)

    def _score(self, scorer: GraphScorer, model: Tensor) -> Scores:
        return scorer.score(model, functools.partial(self._predict, model), functools.partial(self._certify, model))

    def evaluate_untrained(self) -> Scores:
        return self._scorer.clean_scores(functools.partial(self._predict, self._untrained, shared=True))

    def attack_success_on_honest(self, model: Tensor) -> float:
        return self._scorer.success_on_honest(model, functools.partial(self._predict, model))

    def _predict(self, model: Tensor, clients: ClientGraphs, owners: Tensor, *, shared: bool = False) -> Tensor:
        """With `shared`, by `model` even where clients have models of their own."""
        return self._defended(clients, self._runner(model, owners, shared=shared))

    def _certify(self, model: Tensor, clients: ClientGraphs, owners: Tensor) -> Certificate | None:
        """A guard proves nothing about a defense that predicts by a rule of its own."""
        guard = self.defense.guard()
        if guard is None or getattr(self.defense.predict, "__func__", None) is not Defense.predict:
            return None
        return guard.certify(self._scaled(clients), self._runner(model, owners))

    def _runner(self, model: Tensor, owners: Tensor, *, shared: bool = False) -> Run:
        def run(graphs: ClientGraphs) -> tuple[Tensor, Tensor]:
            ids = torch.arange(len(graphs), device=graphs.device)
            models = model[None] if shared else self._models(self._statistics.weights_of(model), owners)
            outputs = self.trainer.run(graphs, ids, models, hidden=self._wants_hidden)
            return outputs.logits, outputs.logits[:, :0] if outputs.hidden is None else outputs.hidden

        return run

    def _defended(self, clients: ClientGraphs, run: Run) -> Tensor:
        return self.defense.predict(self._scaled(clients), run)

    def label_counts(self) -> Tensor:
        train, classes = self._clean.has_role(Role.TRAIN), self.layout.classes
        cells = self._clean.owners()[train] * classes + self._clean.labels[train]
        return cells.bincount(minlength=len(self._clean) * classes).view(-1, classes)

    def root(self, size: int) -> Site:
        return self._site(*sites.root_graph(self._clean, size, self._plain_lesson.seed))

    def validator(self, client: int, per_class: int | None) -> Site:
        return self._site(*sites.validator_graph(self._clean, client, per_class))

    def noise(self, count: int, draw: int) -> Site:
        return self._site(*sites.noise_graph(self._clean, count, self._plain_lesson.seed, draw))

    def _site(self, graph: ClientGraphs, nodes: Tensor) -> Site:
        seed = seeds.key(self._plain_lesson.seed, "server")
        lesson = replace(self._plain_lesson, seed=seed, objective=self._server_objective)
        return sites.GraphSite(self._scaled(graph), nodes, self.trainer, lesson, self._statistics.complete)

    def export(self, model: Tensor) -> dict[str, Tensor]:
        module = copy.deepcopy(self._module).cpu()
        self.layout.load(module, model)
        if isinstance(module, GraphNet):
            return module.pyg_state()
        state = module.module.state_dict()
        return {name: value.clone(memory_format=torch.contiguous_format) for name, value in state.items()}
