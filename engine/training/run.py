"""`engine train`: trains a detector on synthetic datasets and records it in the ledger."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

import msgspec

from engine.datasets.catalogue import is_simulated
from engine.datasets.imports.detector import get_stored_detector, store_detector
from engine.detector.origin import TrainingOrigin, TrainingPlan, compute_geometry_digest
from engine.detector.precision import choose_precision, disable_tf32, use_deterministic_cudnn
from engine.geometry.device import Device, choose_device
from engine.geometry.subsampling import TEST_FRAME_POINTS
from engine.sampling.frame_weights import FrameWeights, compute_example_weights
from engine.sampling.table import ClassTable
from engine.structures.labels import Labels
from engine.structures.sampling import Method, Sampling, to_sampling
from engine.training.config import ConfigOverrides, ConfigTemplate
from engine.training.data import DataOptions, RunData, open_run_data
from engine.training.distributed import DistributedContext, join_process_group
from engine.training.loop import TrainingLoop
from engine.training.preflight import validate_training_data
from engine.training.run_directory import EpochResult, RunDirectory
from engine.utils.arguments import to_name_list
from engine.utils.code_version import get_code_version
from engine.workspace.workspace import Workspace
from guards.digests import compute_digest
from guards.errors import InputError, format_truncated_list, require_in_range
from ledger.names import check_name, require_unused
from ledger.source_details import DetectorDetails
from ledger.sources import TRAINING_PREFIX, get_current_sources, merge_inputs
from ledger.store import find_file_fault


class TrainResult(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    checkpoint: str
    config: str
    curves: str | None  # None once the run directory is deleted
    plan: TrainingPlan
    classes: ClassTable
    epochs: list[EpochResult]
    notes: list[str]


@dataclass(frozen=True, kw_only=True)
class _TrainingOptions:
    """The validated arguments of `train`."""

    data: DataOptions
    template: ConfigTemplate
    overrides: ConfigOverrides
    sampling: Sampling | Method
    seed: int
    device: Device
    precision: str  # the name of a dtype


def train(
    workspace: Workspace,
    datasets: str | Sequence[str],
    name: str,
    *,
    config: str | Path | None = None,
    sampling: Sampling | Method = "ga-eirfs",
    val: str | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    points: int = TEST_FRAME_POINTS,
    fit_anchors: bool = False,
    rename: Mapping[str, str] | None = None,
    drop: Collection[str] = (),
    seed: int = 0,
    device: str = "auto",
    precision: str = "auto",
) -> TrainResult:
    """Train PointPillars, and import the last epoch as the detector `name`. Call it again to resume.

    `config` is "cpu", "full" or an OpenPCDet YAML file. The default is "full" on CUDA and otherwise "cpu".
    """
    check_name(name)
    require_in_range("seed", seed, 0)
    for option, value in (("epochs", epochs), ("batch-size", batch_size), ("points", points)):
        require_in_range(option, 1 if value is None else value, 1, 2**31)
    data_options = DataOptions(to_name_list(datasets), val, points, rename, drop)
    selected_device = choose_device(device)
    options = _TrainingOptions(
        data=data_options,
        template=ConfigTemplate(
            config or ("full" if selected_device.name == "cuda" else "cpu"), workspace.track
        ),
        overrides=ConfigOverrides(epochs, batch_size, refit_anchors=fit_anchors),
        sampling=sampling,
        seed=seed,
        device=selected_device,
        precision=choose_precision(precision, selected_device),
    )
    return _run_training(workspace, name, options)


def _run_training(workspace: Workspace, name: str, options: _TrainingOptions) -> TrainResult:
    with (
        join_process_group(options.device) as context,
        use_deterministic_cudnn(),
        disable_tf32(),
        open_run_data(workspace, options.data, options.template, context) as data,
    ):
        run = _TrainingRun(workspace, name, options, data, context)
        run.require_same_plan()
        recorded_epochs = run.load_recorded_epochs()
        run.validate_data()
        frame_weights = run.compute_frame_weights()
        if recorded_epochs:
            data.notes.append(f"'{name}' had already been trained with these settings.")
        epochs = recorded_epochs or run.train_and_store_detector(frame_weights)
    return run.build_result(epochs, frame_weights.table)


class _TrainingRun:
    """The steps of a run. Every rank must call them in the same order, because they synchronise."""

    def __init__(
        self,
        workspace: Workspace,
        name: str,
        options: _TrainingOptions,
        data: RunData,
        context: DistributedContext,
    ) -> None:
        self._workspace, self._name, self._options = workspace, name, options
        self._data, self._context = data, context
        self._directory = RunDirectory(workspace.root, name)
        self._labels = Labels.concatenate_labels(data.examples.labels)
        self._config = options.template.complete_config(self._labels, options.overrides)
        self._plan = self._build_plan()

    def require_same_plan(self) -> None:
        if not self._context.is_equal_across_ranks(self._plan):
            raise InputError(
                "The training plan differs between ranks. Give every machine the same data and settings."
            )

    def load_recorded_epochs(self) -> list[EpochResult]:
        return self._context.run_and_broadcast(
            lambda: _read_recorded_epochs(self._workspace, self._name, self._plan)
        )

    def validate_data(self) -> None:
        encoding = self._config.detector.data_config.point_feature_encoding
        examples, config_path = self._data.examples, self._options.template.path
        self._data.notes.extend(
            self._context.run_and_broadcast(lambda: validate_training_data(examples, encoding, config_path))
        )

    def compute_frame_weights(self) -> FrameWeights:
        return self._context.run_and_broadcast(
            lambda: compute_example_weights(self._workspace, self._data.examples, self._plan.sampler)
        )

    def train_and_store_detector(self, frame_weights: FrameWeights) -> list[EpochResult]:
        context, directory = self._context, self._directory
        context.run_on_main_rank(lambda: directory.initialize_run(self._plan, self._config.text))
        epochs = TrainingLoop(
            self._data, self._config, frame_weights, self._build_origin(), context, directory
        ).run_epochs()
        checkpoint = directory.get_checkpoint_path(len(epochs))
        context.run_on_main_rank(
            lambda: store_detector(
                self._workspace, checkpoint, directory.config_path, self._name, "native", {"epochs": epochs}
            )
        )
        return epochs

    def build_result(self, epochs: list[EpochResult], table: ClassTable) -> TrainResult:
        notes = list(self._data.notes)
        if missing := [name for name in self._options.template.class_names if name not in self._labels.name]:
            notes.append(
                f"No training label is of the class {format_truncated_list(missing, 20)}, so it was not "
                "learnt."
            )
        checkpoint, config = self._locate_detector_files(epochs)
        return TrainResult(
            name=self._name,
            checkpoint=str(checkpoint),
            config=str(config),
            curves=str(self._directory.curves_path) if self._directory.curves_path.exists() else None,
            plan=self._plan,
            classes=table,
            epochs=epochs,
            notes=notes + table.notes,
        )

    def _locate_detector_files(self, epochs: list[EpochResult]) -> tuple[Path, Path]:
        """Return the run's checkpoint and config, or the stored copies if either is missing or modified."""
        checkpoint, config = self._directory.get_checkpoint_path(len(epochs)), self._directory.config_path
        if self._context.rank == 0 and (
            find_file_fault(checkpoint, epochs[-1].checkpoint) or find_file_fault(config, self._plan.config)
        ):
            _, stored_paths = get_stored_detector(self._workspace, self._name)
            return stored_paths["checkpoint"], stored_paths["config"]
        return checkpoint, config

    def _build_plan(self) -> TrainingPlan:
        validation_source = self._data.validation_source
        return TrainingPlan(
            datasets=[(source.name, source.digest) for source in self._data.sources],
            classes=self._data.classes,
            points=self._options.data.max_points,
            sampler=to_sampling(self._options.sampling),
            config=compute_digest(self._config.text.encode()),
            seed=self._options.seed,
            processes=self._context.world_size,
            precision=self._options.precision,
            validation=validation_source and (validation_source.name, validation_source.digest),
        )

    def _build_origin(self) -> TrainingOrigin:
        sources = self._data.sources
        dataset_digests = {TRAINING_PREFIX + source.name: source.digest for source in sources}
        return TrainingOrigin(
            plan=self._plan,
            epoch=0,
            device=self._options.device.name,
            code_version=get_code_version(),
            geometry=compute_geometry_digest(self._config.detector),
            made_from=reduce(merge_inputs, (source.inputs for source in sources), dataset_digests),
            disclosure=list(dict.fromkeys(line for source in sources for line in source.disclosure)),
            simulated=all(is_simulated(self._workspace.track, source) for source in sources),
        )


def _read_recorded_epochs(workspace: Workspace, name: str, plan: TrainingPlan) -> list[EpochResult]:
    """Return the epochs of this run if it has finished, else []. Raise if `name` is otherwise in use."""
    with workspace.database.read() as ledger:
        details = source.details if (source := get_current_sources(ledger).get(name)) else None
        if not isinstance(details, DetectorDetails) or details.epochs is None:
            require_unused(ledger, name)
            return []
    if differences := msgspec.convert(details.training, TrainingOrigin).plan.list_differences(plan):
        raise InputError(
            f"A detector is already called '{name}', and its run differs in: "
            f"{format_truncated_list(differences, 10)}. Repeat its settings to see it, or train under "
            "another name or in another workspace."
        )
    return msgspec.convert(details.epochs, list[EpochResult])
