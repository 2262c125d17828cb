"""The round loop's task for images and tables."""

import copy
import functools
import math
from dataclasses import replace

import torch
from torch import Tensor, nn

from fedtd_fast import memory, settings
from fedtd_fast.attacks.base import Attack
from fedtd_fast.attacks.samples import SampleAttack, SampleSetup
from fedtd_fast.config import Config
from fedtd_fast.data import sample_draws
from fedtd_fast.data.client_samples import ClientSamples, SampleFederation
from fedtd_fast.defenses.base import Defense, Needs, Site
from fedtd_fast.engine.gatherer import Gatherer
from fedtd_fast.engine.samples.lesson import Lesson, state_for_moments, state_for_previous
from fedtd_fast.engine.samples.personal import Personalisation
from fedtd_fast.engine.samples.warmup import warmed_up
from fedtd_fast.engine.server import Upload
from fedtd_fast.errors import InputError
from fedtd_fast.evaluation.scores import Scores
from fedtd_fast.models import SAMPLE_MODELS, own
from fedtd_fast.models.layout import Layout
from fedtd_fast.models.sample_nets import ConvNet, MlpNet
from fedtd_fast.ops import convnet, ragged
from fedtd_fast.ops.schedule import Schedule
from fedtd_fast.tasks.samples import scoring, sites
from fedtd_fast.tasks.samples.modules import build_module
from fedtd_fast.tasks.task import Task
from fedtd_fast.training.samples.network import Network
from fedtd_fast.training.samples.recipe import Recipe
from fedtd_fast.training.samples.trainer import AttackersTrainer, Trainer, TrainSettings
from fedtd_fast.training.step import LocalLoss
from fedtd_fast.updates import DenseUpdates, Updates

# Without a held-out share, `validate` scores this many training samples.
TRAINING_SAMPLES_SCORED = 10_000
# The untrained model is only a baseline, and is scored on at most so many images.
UNTRAINED_IMAGES_SCORED = 1000
PAPER_PROTOCOL = {"attacker_draw": "floor"}


class SampleTask(Task):
    def __init__(self, config: Config, data: SampleFederation, defense: Defense, device: torch.device) -> None:
        if defense.needs & (Needs.REPORTS | Needs.HIDDEN_UNITS | Needs.LAYER_NORM):
            raise InputError("the defense needs reports from clients or a layer norm, which only graph models offer.")
        train = config.build(TrainSettings, "train", PAPER_PROTOCOL if config.protocol == "paper" else None)
        if train.judge_statistics is None:
            train.judge_statistics = config.protocol == "paper"
        self._config, self._data, self.defense = config, data, defense
        self._test = data.test_inputs.to(device), data.test_labels.to(device)
        clients, self._held_out = _hold_out(data.clients.to(device), train.validation_share, config.seed)

        self._module, self.model_name, self._model_settings = build_module(config, self._test[0][:1], data.classes)
        self.settings = self._model_settings | settings.values_of(train, "train")
        self.layout = Layout.of(self._module, data.classes)
        self.judged = self.layout if train.judge_statistics else self.layout.without_statistics()
        mlp = self._module if train.batched and not train.bfloat16 and type(self._module) is MlpNet else None
        shape = tuple(clients.inputs.shape[1:])
        self.engine, self.engine_reason = _choose_engine(config, train, self._module, shape, data.classes)
        fused = convnet.FusedConvNet(shape, data.classes) if self.engine == "native" else None
        network = Network(self._module, self.layout, fused)
        self._trainer = Trainer(
            clients, network, mlp, train, config.local_epochs, config.seed, data.augment, self.engine == "batched"
        )
        self._personal = Personalisation(train.personalize, self._module, self.layout, device)
        self.server_optimizer, self.private = train, self._personal.private
        self.attacker_draw = train.attacker_draw
        self.state = self._personal.initial_state(len(clients))
        if Schedule(optimizer=train.optimizer).keeps_moments:
            self.state |= state_for_moments(len(clients), network.trainable, device)

        self._is_variance = torch.zeros(self.layout.size, dtype=torch.bool, device=device)
        for entry in self.layout.entries:
            self._is_variance[entry.start : entry.stop] = entry.name.endswith("running_var")
        # That of the round in play.
        self._model = self.layout.flatten(self._module)

    def arm(self, attack: Attack | None, attackers: Tensor) -> Tensor:
        clients, data = self._trainer.samples, self._data
        self._attack = attack
        self._attacks = torch.zeros(len(clients), dtype=torch.bool, device=clients.device).index_fill(
            0, attackers, True
        )
        if attack is not None:
            module, seed = copy.deepcopy(self._module), self._config.seed
            attack.prepare(SampleSetup(clients, attackers, data.classes, module, self.layout, seed, data.edge_cases))
        if isinstance(attack, SampleAttack) and (withheld := attack.withheld()) is not None:
            self._trainer = replace(self._trainer, samples=_without(clients, withheld))
        if any(method is not None and method.keeps_previous_model for method in (self.defense, attack)):
            self.state |= state_for_previous(len(clients), self._model)
        described = [self.model_name, self._model_settings] if self.model_name in SAMPLE_MODELS else None
        self._untrained = self._model.clone()
        self._model = warmed_up(self._model, self._trainer, self._config, data, described)
        return self._model

    def train(self, round: int, model: Tensor, ids: Tensor) -> Upload:
        attack, trainer, trainable = self._attack, self._trainer, self._trainer.network.trainable
        mine = self._attacks[ids] & (attack is not None and attack.is_active(round))
        if isinstance(attack, SampleAttack):
            attack.observe(model)
            if mine.any():
                attack.adapt(round, model, ids[mine], trainer)
        self._model, measured = model, model.new_empty(len(ids), len(model) - trainable)
        lesson = Lesson(_losses_of(self.defense), self.defense.broadcast(), self.state)

        def train_block(block: slice) -> Updates:
            trained = self._local_models(round, model, ids[block], mine[block], lesson)
            lesson.remember(ids[block], trained)
            self._personal.withhold(self.state, model, ids[block], trained)
            measured[block] = trained[:, trainable:]
            return DenseUpdates(trained.sub_(model)[:, : self.judged.size].contiguous())

        gatherer = Gatherer(self.defense, attack, round, model[: self.judged.size], mine)
        updates = gatherer.gather(train_block, torch.full((len(ids),), 4 * len(model)))
        self._personal.train_own(self.state, model, ids[~self._attacks[ids]], round, trainer)
        if attack is not None and mine.any():
            updates = gatherer.tampered(updates)
        return Upload(updates, trainer.samples.ptr.diff()[ids], statistics=measured, folded=gatherer.folded)

    def _local_models(self, round: int, model: Tensor, ids: Tensor, mine: Tensor, lesson: Lesson) -> Tensor:
        starts, attack = functools.partial(self._personal.starts, self.state, model), self._attack
        if not mine.any():
            return self._trainer.train(starts(ids), ids, round, Recipe(), lesson)
        trained = model.new_empty(len(ids), len(model))
        trained[~mine] = self._trainer.train(starts(ids[~mine]), ids[~mine], round, Recipe(), lesson)
        theirs = AttackersTrainer(self._trainer, replace(lesson, losses=lesson.losses + _losses_of(attack)))
        if isinstance(attack, SampleAttack):
            trained[mine] = attack.train(round, starts(ids[mine]), ids[mine], theirs)
        else:
            trained[mine] = theirs.train(starts(ids[mine]), ids[mine], round, Recipe())
        return trained

    def evaluate(self, model: Tensor) -> Scores:
        return self._score(model, self._test, validating=False)

    def validate(self, model: Tensor) -> Scores:
        cases = self._held_out or self._take(self._sample_rows(TRAINING_SAMPLES_SCORED, "validation"))
        return self._score(model, cases, validating=True)

    def evaluate_untrained(self) -> Scores:
        step = math.ceil(len(self._test[1]) / UNTRAINED_IMAGES_SCORED) if self._data.kind == "image" else 1
        inputs, labels = (part[:: max(1, step)] for part in self._test)
        return scoring.scores_of((self._trainer.network.logits(self._untrained, inputs), labels), None, None)

    def _score(self, model: Tensor, clean: scoring.Cases, *, validating: bool) -> Scores:
        network, cases, target = self._trainer.network, [clean], None
        if isinstance(self._attack, SampleAttack):
            cases.append(self._attack.test_cases(*clean, validating=validating))
            target = self._attack.target
        inputs, labels = zip(*cases, strict=True)
        honest = (~self._attacks).nonzero().flatten()
        if self._personal.method is None:
            predictions = [network.logits(model, part) for part in inputs]
        elif not len(honest):
            return Scores(None, None)
        else:
            counts = self.label_counts()[honest]
            owners = [honest[scoring.deal(part, counts, self._config.seed)] for part in labels]
            models_of = functools.partial(self._personal.own_models, self.state, model, trainer=self._trainer)
            predictions = scoring.predict_by_owner(network, models_of, inputs, owners)
        answers = list(zip(predictions, labels, strict=True))
        scores = scoring.scores_of(answers[0], answers[1] if len(answers) > 1 else None, target)
        triggerless = self._attack is not None and not self._attack.has_trigger
        return replace(scores, target_without_trigger=None) if triggerless else scores

    def label_counts(self) -> Tensor:
        clients, classes = self._trainer.samples, self._data.classes
        cells = ragged.owners(clients.ptr) * classes + clients.labels
        return cells.bincount(minlength=len(clients) * classes).view(-1, classes)

    def root(self, size: int) -> Site:
        inputs, labels = self._take(self._sample_rows(size, "root"))
        return sites.SampleSite(lambda: inputs, labels, self._trainer, self._complete, "root")

    def validator(self, client: int, per_class: int | None) -> Site:
        clients = self._trainer.samples
        rows = torch.arange(*clients.ptr[client : client + 2].tolist(), device=clients.device)
        keys = sample_draws.keys_of(self._config.seed, "validator", client, items=clients.index[rows])
        if per_class is not None:
            chosen = sites.at_most(clients.labels[rows], per_class, keys)
            rows, keys = rows[chosen], keys[chosen]

        def read() -> Tensor:
            deviation = clients.noise[client]
            return sample_draws.add_noise(clients.inputs[rows], keys, deviation) if deviation else clients.inputs[rows]

        return sites.SampleSite(read, clients.labels[rows], self._trainer, self._complete, f"validator {client}")

    def noise(self, count: int, draw: int) -> Site:
        memory.require(12 * count * self._test[0][0].numel(), f"a set of {count:,} random inputs")
        read = functools.cache(functools.partial(sites.noise_inputs, self._trainer, count, draw))
        return sites.SampleSite(read, self._test[1].new_zeros(count), self._trainer, self._complete, "noise")

    def export(self, model: Tensor) -> dict[str, Tensor]:
        self.layout.load(self._module, model)
        return {name: value.cpu().contiguous().clone() for name, value in self._module.state_dict().items()}

    def _complete(self, judged: Tensor) -> Tensor:
        """A scaled update can hold a negative variance. Statistics that the defense does not see are the round's."""
        model = torch.cat([judged.float(), self._model[len(judged) :]])
        if len(judged) > self._trainer.network.trainable:
            return model.masked_fill_(self._is_variance & (model < 0), 0)
        return model

    def _sample_rows(self, count: int, purpose: str) -> Tensor:
        return sample_draws.keys_of(self._config.seed, purpose, items=self._trainer.samples.index).argsort()[:count]

    def _take(self, rows: Tensor) -> scoring.Cases:
        return self._trainer.samples.inputs[rows], self._trainer.samples.labels[rows]


def _choose_engine(
    config: Config, train: TrainSettings, module: nn.Module, shape: tuple[int, ...], classes: int
) -> tuple[str, str]:
    """Its name, and the reason for it."""
    engine, reason = "torch", "on images and tables only the MLP is batched, and only the built-in CNN is fused"
    if config.engine == "torch":
        reason = "as asked"
    elif train.bfloat16:
        reason = "only the loop trains in bfloat16"
    elif type(module) is MlpNet and config.engine != "native":
        engine, reason = ("batched", "clients train in batches") if train.batched else (engine, "train.batched is off")
    # A user's own instance may have frozen layers or hooks, which the kernels would not see.
    elif type(module) is ConvNet and not own.is_own(config.model) and config.engine != "batched":
        obstacle = convnet.obstacle(shape, classes, train.batch_size)
        engine, reason = (engine, obstacle) if obstacle else ("native", "the CNN has fused kernels")
    if config.engine not in ("auto", engine):
        raise InputError(f"the {config.engine} engine cannot train this job: {reason}. Use engine=auto or torch.")
    return engine, reason


def _losses_of(method: Attack | Defense | None) -> tuple[LocalLoss, ...]:
    return () if (loss := LocalLoss.of(method)) is None else (loss,)


def _hold_out(clients: ClientSamples, share: float, seed: int) -> tuple[ClientSamples, scoring.Cases | None]:
    """Takes each sample from its client with probability `share`."""
    if not share:
        return clients, None
    held = sample_draws.uniform(sample_draws.keys_of(seed, "hold-out", items=clients.index), "share", 1)[:, 0] < share
    if held.all() or not held.any():
        raise InputError(f"train.validation_share={share:g} holds out {int(held.sum()):,} of {len(held):,} samples.")
    return _without(clients, held), (clients.inputs[held], clients.labels[held])


def _without(clients: ClientSamples, removed: Tensor) -> ClientSamples:
    kept, ptr = ~removed, ragged.ptr_of(ragged.count(~removed, clients.ptr))
    return replace(
        clients, inputs=clients.inputs[kept], labels=clients.labels[kept], index=clients.index[kept], ptr=ptr
    )
