"""The Python interface: one function for each command. Rejected input raises `Refusal` or a subclass."""

from typing import TYPE_CHECKING

from engine.datasets.catalogue import list_datasets as list_datasets
from engine.datasets.catalogue import show_dataset as show_dataset
from engine.datasets.imports.detections import import_detections as import_detections
from engine.datasets.imports.detector import import_detector as import_detector
from engine.datasets.imports.frames import import_real as import_real
from engine.datasets.imports.frames import import_synthetic as import_synthetic
from engine.datasets.imports.kit_clouds import import_test_clouds as import_test_clouds
from engine.datasets.imports.submission import import_submission as import_submission
from engine.datasets.openpcdet_export import export_dataset as export_dataset
from engine.datasets.scoring_export import export_frames as export_frames
from engine.datasets.splits import split_dataset as split_dataset
from engine.experiments.analysis.diagnosis import diagnose as diagnose
from engine.experiments.analysis.measurement import measure as measure
from engine.experiments.analysis.split_audit import audit_split as audit_split
from engine.experiments.analysis.storage import list_analyses as list_analyses
from engine.experiments.analysis.storage import show_analysis as show_analysis
from engine.experiments.planning.queue import drop_hypothesis as drop_hypothesis
from engine.experiments.planning.queue import list_queue as list_queue
from engine.experiments.planning.queue import queue_recipe as queue_recipe
from engine.experiments.planning.run import plan as plan
from engine.operations.detect import detect as detect
from engine.operations.export_detector import export_detector as export_detector
from engine.operations.init_workspace import init as init
from engine.operations.inspect_cloud import inspect as inspect
from engine.operations.ledger_records import add_finding as add_finding
from engine.operations.ledger_records import check as check
from engine.operations.ledger_records import correct_finding as correct_finding
from engine.operations.ledger_records import history as history
from engine.operations.ledger_records import list_findings as list_findings
from engine.operations.ledger_records import query as query
from engine.operations.ledger_records import retract_finding as retract_finding
from engine.operations.ledger_records import search_findings as search_findings
from engine.operations.ledger_records import show_finding as show_finding
from engine.operations.ledger_records import sql as sql
from engine.operations.ledger_records import supersede as supersede
from engine.operations.query_exports import export_findings as export_findings
from engine.operations.query_exports import export_query as export_query
from engine.operations.query_exports import export_sql as export_sql
from engine.operations.score import score as score
from engine.practice.server import submit_practice as submit_practice
from engine.report.disclosure import disclosure as disclosure
from engine.simulation.site.site_export import show_site as show_site
from engine.structures.sampling import Sampling as Sampling
from engine.submission.build.export import export as export
from engine.submission.build.run import build as build
from engine.submission.results.class_status import freeze as freeze
from engine.submission.results.class_status import transfer as transfer
from engine.submission.results.class_status import unfreeze as unfreeze
from engine.submission.results.diff import diff as diff
from engine.submission.results.lookup import predict as predict
from engine.submission.results.record import record as record
from engine.submission.results.status import status as status
from engine.submission.results.validate import validate as validate
from engine.utils.lazy_imports import create_lazy_exports
from engine.visualization.view import view as view
from engine.workspace.audit import audit as audit
from engine.workspace.audit import fingerprint_forbidden as fingerprint_forbidden
from engine.workspace.backups import backup as backup
from engine.workspace.backups import export_ledger as export_ledger
from engine.workspace.backups import restore as restore
from engine.workspace.cleanup import clean as clean
from engine.workspace.workspace import Workspace as Workspace
from guards.errors import GuardError as GuardError
from guards.errors import InputError as InputError
from guards.errors import Refusal as Refusal

if TYPE_CHECKING:
    # Imported on first access, because torch, Numba, Embree and SciPy dominate the import time.
    from engine.experiments.analysis.calibration import calibrate as calibrate
    from engine.experiments.analysis.recipe_audit import audit_recipe as audit_recipe
    from engine.experiments.realism.analysis import analyse_realism as analyse_realism
    from engine.experiments.realism.dataset_alignment import align_dataset as align_dataset
    from engine.experiments.tuning.run import tune as tune
    from engine.practice.create import create_practice as create_practice
    from engine.practice.demo import run_demo as run_demo
    from engine.report.run import report as report
    from engine.sampling.frame_weights import weigh_datasets as weigh_datasets
    from engine.sampling.openpcdet import weigh_infos as weigh_infos
    from engine.sampling.plot import plot_class_table as plot_class_table
    from engine.sampling.sampler import RepeatFactorSampler as RepeatFactorSampler
    from engine.simulation.scenes_command import simulate_scenes as simulate_scenes
    from engine.simulation.site.fitting import fit_site as fit_site
    from engine.simulation.twin_commands import insert_objects as insert_objects
    from engine.simulation.twin_commands import repair_twin as repair_twin
    from engine.training.run import train as train
else:
    __getattr__, __dir__, __all__ = create_lazy_exports(__name__)
