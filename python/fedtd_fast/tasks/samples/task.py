"""Classifying images, or the rows of a table."""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from fedtd_fast import cache, memory
from fedtd_fast.attacks.base import Attack
from fedtd_fast.attacks.samples import SampleAttack, SampleSetup
from fedtd_fast.config import Config
from fedtd_fast.data import sample_draws
from fedtd_fast.data.client_samples import ClientSamples, SampleFederation
from fedtd_fast.defenses.base import Needs, ReferenceData
from fedtd_fast.defenses.chain import Chain
from fedtd_fast.errors import InputError
from fedtd_fast.evaluation.scores import Scores
from fedtd_fast.models import own
from fedtd_fast.models.sample_nets import ConvNet, MlpNet
from fedtd_fast.ops import convnet, ragged
from fedtd_fast.ops.objectives import terms_of
from fedtd_fast.ops.schedule import Optimizer
from fedtd_fast.settings import Count, NonNegative, ShareBelowOne
from fedtd_fast.tasks.samples import reference_data, scoring
from fedtd_fast.tasks.samples.attackers import AttackersTrainer
from fedtd_fast.tasks.samples.modules import build_module
from fedtd_fast.tasks.task import ModelsOf, Task
from fedtd_fast.training.samples.local_training import SampleTraining
from fedtd_fast.training.samples.model import SampleModel
from fedtd_fast.training.samples.network import FlatModule
from fedtd_fast.training.samples.trainer import SampleTrainer
from fedtd_fast.training.settings import Draw, TrainSettings
from fedtd_fast.training.trainer import Objective, Trainer

# The untrained model is only a baseline, and is scored on at most so many images.
UNTRAINED_IMAGES_SCORED = 1000


@dataclass(kw_only=True)
class SampleSettings(TrainSettings):
    optimizer: Optimizer = "sgd"
    weight_decay: NonNegative = 0.0
    attacker_draw: Draw = "mean"
    batch_size: Count = 64
    """Samples in a step."""
    batched: bool = True
    """False trains the MLP as any other module, with other dropout masks."""
    validation_share: ShareBelowOne = 0.0
    """Training samples held out for choosing settings."""
    bfloat16: bool = False
    """Train under `torch.autocast`, one client at a time. Weights, updates and scoring stay in float32."""


class SampleTask(Task):
    settings_class = SampleSettings

    clients: ClientSamples
    trainer: SampleTrainer

    def __init__(self, config: Config, data: SampleFederation, defense: Chain, device: torch.device) -> None:
        if Needs.LAYER_NORM in defense.needs:
            raise InputError("the defense needs a layer norm, which only graph models offer.")
        super().__init__(config, defense)
        self._data, train = data, self.train
        self._test = data.test_inputs.to(device), data.test_labels.to(device)
        self.clients, self._held_out = _hold_out(data.clients.to(device), train.validation_share, config.seed)
        self.adopt(*build_module(config, self._test[0][:1], data.classes), data.classes)
        module, shape = self.module, tuple(self.clients.inputs.shape[1:])
        engine, self.engine_reason = _choose_engine(config, train, module, shape, data.classes)
        fused = convnet.FusedConvNet(shape, data.classes) if engine == "native" else None
        self._network = FlatModule(module, self.layout, fused)
        mlp = module if train.batched and not train.bfloat16 and type(module) is MlpNet else None
        model = SampleModel(self._network, mlp, engine == "batched", train.bfloat16)
        self.trainer = SampleTrainer(engine, model, data.augment)

    @classmethod
    def defaults(cls, config: Config, group: str) -> dict[str, Any]:
        of_paper = (config.protocol, group) == ("paper", "train")
        return {"attacker_draw": "floor", "judge_statistics": True} if of_paper else {}

    def arm(self, attack: Attack | None, attackers: Tensor) -> None:
        clients, data, self._attack = self.clients, self._data, attack
        everyone = torch.arange(len(clients), device=clients.device)
        self._honest = everyone[~torch.isin(everyone, attackers)]
        if attack is not None:
            module, seed = copy.deepcopy(self.module), self.config.seed
            attack.prepare(SampleSetup(clients, attackers, data.classes, module, self.layout, seed, data.edge_cases))
        if isinstance(attack, SampleAttack) and (withheld := attack.withheld()) is not None:
            self.clients = _without(clients, withheld)
        if self.objective() != super().objective():
            self.notes.append("The defense's objective has a part that works only on graphs, which was not used.")
        self.notes += [
            f"{type(stage).__name__}.{hook} works only on graphs, and was not used."
            for stage in self.defense.stages
            for hook in sorted(stage.hooks & {"training_graphs", "guard", "predict"})
        ]

    def trainer_with(self, hooks: Sequence[str]) -> tuple[Trainer, str]:
        return self.trainer, self.engine_reason

    def attackers_trainer(self) -> Trainer | None:
        if not isinstance(self._attack, SampleAttack):
            return self.trainer
        return AttackersTrainer(self.trainer.name, self.trainer.model, self.trainer.augment, attack=self._attack)

    def poisoned(self, round: int, attackers: Tensor | None) -> ClientSamples:
        """Attackers poison each batch as they train on it."""
        if isinstance(self._attack, SampleAttack):
            self._attack.observe(self.model)
            if attackers is not None and len(attackers):
                self._attack.adapt(round, self.model, attackers, self.local_training())
        return self.clients

    def local_training(self) -> SampleTraining:
        """On the clean data, with no defense's part in it."""
        return self.trainer.on(self.clients, self.plain)

    def objective(self) -> Objective | None:
        return tuple(term for term in terms_of(super().objective()) if not term.reads_all_nodes) or None

    def sizes(self, clients: ClientSamples) -> Tensor:
        return clients.ptr.diff()

    def resampled(self, clients: ClientSamples, whole: int) -> ClientSamples:
        rows = self.redrawn_rows(clients, whole)
        return replace(clients, inputs=clients.inputs[rows], labels=clients.labels[rows], index=clients.index[rows])

    def identity(self) -> Any:
        clients = self.clients
        return [cache.digest(clients.ptr, clients.index, clients.noise, clients.mean, clients.std), self._data.augment]

    def evaluate(self, model: Tensor, models_of: ModelsOf | None = None) -> Scores:
        return self._score(model, models_of, self._test, validating=False)

    def validate(self, model: Tensor, models_of: ModelsOf | None = None) -> Scores:
        if self._held_out is None:
            raise InputError("there are no samples to choose settings on: hold some out with train.validation_share.")
        return self._score(model, models_of, self._held_out, validating=True)

    def evaluate_untrained(self) -> Scores:
        step = math.ceil(len(self._test[1]) / UNTRAINED_IMAGES_SCORED) if self._data.kind == "image" else 1
        inputs, labels = (part[:: max(1, step)] for part in self._test)
        return scoring.scores_of((self._network.logits(self.untrained, inputs), labels), None, None)

    def _score(self, model: Tensor, models_of: ModelsOf | None, clean: scoring.Cases, *, validating: bool) -> Scores:
        attack, cases, honest = self._attack, [clean], self._honest
        if isinstance(attack, SampleAttack):
            cases.append(attack.test_cases(*clean, validating=validating))
        inputs, labels = zip(*cases, strict=True)
        if models_of is None:
            predictions = [self._network.logits(model, part) for part in inputs]
        elif not len(honest):
            return Scores(None, None)
        else:
            counts = self.label_counts()[honest]
            owners = [honest[scoring.deal(part, counts, self.config.seed)] for part in labels]
            predictions = scoring.predict_by_owner(self._network, models_of, inputs, owners)
        answers = list(zip(predictions, labels, strict=True))
        if not isinstance(attack, SampleAttack):
            return scoring.scores_of(answers[0], None, None)
        scores = scoring.scores_of(answers[0], answers[1], attack.target, attack.count_target)
        return scores if attack.has_trigger else replace(scores, target_without_trigger=None)

    def label_counts(self) -> Tensor:
        clients, classes = self.clients, self._data.classes
        cells = clients.owners() * classes + clients.labels
        return cells.bincount(minlength=len(clients) * classes).view(-1, classes)

    def root(self, size: int) -> ReferenceData:
        rows = sample_draws.keys_of(self.config.seed, "root", items=self.clients.index).argsort()[:size]
        inputs = self.clients.inputs[rows]
        return self._reference(lambda: inputs, self.clients.labels[rows], "root")

    def validator(self, client: int, per_class: int | None) -> ReferenceData:
        clients = self.clients
        rows = torch.arange(*clients.ptr[client : client + 2].tolist(), device=clients.device)
        keys = sample_draws.keys_of(self.config.seed, "validator", client, items=clients.index[rows])
        if per_class is not None:
            chosen = reference_data.at_most(clients.labels[rows], per_class, keys)
            rows, keys = rows[chosen], keys[chosen]

        def read() -> Tensor:
            deviation = clients.noise[client]
            return sample_draws.add_noise(clients.inputs[rows], keys, deviation) if deviation else clients.inputs[rows]

        return self._reference(read, clients.labels[rows], f"validator {client}")

    def noise(self, count: int, draw: int) -> ReferenceData:
        memory.require(12 * count * self._test[0][0].numel(), f"a set of {count:,} random inputs")
        read = functools.partial(reference_data.noise_inputs, self.clients, self.config.seed, count, draw)
        return self._reference(functools.cache(read), self._test[1].new_zeros(count), "noise")

    def _reference(self, read: Callable[[], Tensor], labels: Tensor, stream: str) -> ReferenceData:
        training = replace(self.plain, stream=stream)
        return reference_data.ReferenceSamples(read, labels, self.clients, self.trainer, training, self.complete)

    def export(self, model: Tensor) -> dict[str, Tensor]:
        self.layout.load(self.module, model)
        return {name: value.cpu().contiguous().clone() for name, value in self.module.state_dict().items()}


def _choose_engine(
    config: Config, train: SampleSettings, module: nn.Module, shape: tuple[int, ...], classes: int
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


def _hold_out(clients: ClientSamples, share: float, seed: int) -> tuple[ClientSamples, scoring.Cases | None]:
    """Takes each sample from its client with probability `share`."""
    if not share:
        return clients, None
    held = (
        sample_draws.uniform(sample_draws.keys_of(seed, "hold-out", items=clients.originals()), "share", 1)[:, 0]
        < share
    )
    if held.all() or not held.any():
        raise InputError(f"train.validation_share={share:g} holds out {int(held.sum()):,} of {len(held):,} samples.")
    return _without(clients, held), (clients.inputs[held], clients.labels[held])


def _without(clients: ClientSamples, removed: Tensor) -> ClientSamples:
    kept, ptr = ~removed, ragged.ptr_of(ragged.count(~removed, clients.ptr))
    return replace(
        clients, inputs=clients.inputs[kept], labels=clients.labels[kept], index=clients.index[kept], ptr=ptr
    )
