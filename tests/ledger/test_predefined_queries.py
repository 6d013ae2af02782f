import random

import duckdb
import pytest

from engine import api
from engine.operations.ledger_records import query
from engine.submission.results.verdicts import compute_verdicts
from ledger.analyses import LocalScore, SplitUse, add_analysis, add_local_scores
from ledger.components import Component, Lineage, add_components
from ledger.history import update_attributions
from ledger.hypotheses import Hypothesis, add_hypothesis, drop_hypothesis
from ledger.reported_scores import ServerResponse
from ledger.submissions import Submission, add_submission
from ledger.uploads import add_upload
from tests.support import toy
from tests.support.workspace import make_scores

DISTANCES = ("CD", "MMD", "EMD", "FPD")


def create_random_history(workspace, seed, upload_count=40, variant_count=12):
    """Create uploads with ties, equivalent components, empty classes, partial scores and bad controls."""
    rng, track = random.Random(seed), workspace.track
    day_rng = random.Random(seed)
    pools, true_scores = {}, {}
    for part in track.parts:
        pools[part] = []
        for variant in range(variant_count):
            size = int(variant > 0 or part == "frames")
            pools[part] += [
                Component(f"{part}-{variant}-{copy_index}", part, f"{part}-{variant}", "", size)
                for copy_index in (0, 1)
            ]
            true_scores[f"{part}-{variant}"] = size * (
                rng.choice([0.1, 0.2, 0.3, 0.4]) + rng.choice([0, 2e-5, 0.01])
            )
    submissions = []
    with workspace.database.write() as ledger:
        add_components(ledger, [component for pool in pools.values() for component in pool], [])
        for number in range(1, upload_count + 1):
            template = rng.choice(submissions) if submissions else None
            parts = {
                part: template.parts[part] if template and rng.random() < 0.5 else rng.choice(pool)
                for part, pool in pools.items()
            }
            base = template.id if template and rng.random() < 0.6 else None
            submissions.append(
                Submission(number, f"v{number}", f"zip{number}", None, base, None, None, parts)
            )
            add_submission(ledger, submissions[-1], dict.fromkeys(parts, "imported"))
        for submission in rng.choices(submissions, k=upload_count):
            value = {part: true_scores[component.measured_as] for part, component in submission.parts.items()}
            aps = {name: value[name] + 0.05 * (rng.random() < 0.04) for name in toy.SCORED_CLASSES}
            response = toy.summarise_scores(aps, (2.5, 0.001, 1 + value["frames"], 0.9))
            omitted_keys = rng.choice([(), (), DISTANCES, ["score_realism"], ["AP_3d_0.5_R40_Van"]])
            decimals = rng.choice([4, 6])
            values = {
                key: (round(score, decimals), decimals)
                for key, score in response.items()
                if key not in (*omitted_keys, "valid_submission")
            }
            reported = (
                ServerResponse("", "", "broken")
                if rng.random() < 0.1
                else ServerResponse("", "", None, values)
            )
            add_upload(ledger, track, submission, reported, f"2026-01-0{day_rng.randint(1, 9)}")
        update_attributions(ledger, track)
    api.supersede(workspace, "upload", rng.randint(1, upload_count), "a mistake")
    api.supersede(workspace, "submission", f"v{rng.randint(1, 5)}", "a mistake")


@pytest.mark.parametrize("seed", range(8))
def test_views_agree_with_status_and_verdicts(workspace_fixture, seed):
    create_random_history(workspace_fixture.ws, seed)
    history = workspace_fixture.ws.load_history()
    expected = {
        (upload.id, part): (
            verdict.role,
            verdict.verdict,
            verdict.score,
            verdict.before,
            verdict.against,
            verdict.gain,
        )
        for upload in history.valid_uploads
        for part, verdict in compute_verdicts(history, upload).items()
        if verdict.score is not None
    }
    rows = {(row["upload"], row["part"]): row for row in workspace_fixture.run_sql("FROM part_verdicts")}
    columns = ("role", "verdict", "score", "before", "against", "gain")
    assert {
        key: tuple(row[name] for name in columns)
        for key, row in rows.items()
        if row["verdict"] != "unattributed"
    } == expected
    assert {fields[1] for fields in expected.values()} >= {"better", "worse", "held"}
    assert {key[0] for key in rows.keys() - expected} == {
        key for key, mismatches in history.control_mismatches.items() if mismatches
    }

    assert {(row["upload"], row["part"]) for row in query(workspace_fixture.ws, "failed")} == {
        *(key for key, fields in expected.items() if fields[1] in ("worse", "same")),
        *((upload.id, None) for upload in history.uploads if upload.rejection),
    }
    assert [tuple(row.values()) for row in query(workspace_fixture.ws, "best")] == [
        (part, best.score, best.component, best.submission)
        for part, best in api.status(workspace_fixture.ws).best_parts.items()
        if best
    ]


@pytest.fixture
def workspace_with_uploads(workspace_fixture):
    workspace_fixture.import_submission("v1")
    workspace_fixture.record_scores("v1", make_scores(van=0.1))
    workspace_fixture.build_recipe(
        'base = "v1"\nclasses.Van.stages = [{ op = "keep_both", donor = "Car" }]', name="v2"
    )
    workspace_fixture.record_scores("v2", make_scores(van=0.3))
    workspace_fixture.build_recipe(
        'base = "v2"\nclasses.Van.stages = [{ op = "resize", length = 1.1 }]', name="v/3"
    )
    workspace_fixture.record_scores("v/3", make_scores(van=0.25))
    return workspace_fixture


def get_component_id(workspace_fixture, name, part):
    return workspace_fixture.ws.load_history().get_submission(name).parts[part].id


def test_history_query_lists_server_and_local_scores(workspace_with_uploads, cli):
    component = get_component_id(workspace_with_uploads, "v2", "Van")
    with workspace_with_uploads.ws.database.write() as ledger:
        add_analysis(ledger, 1, "score", "Van", {}, [], {}, "test")
        local_score = LocalScore(component, "Van", "slice", None, 0.5, None, False, "", "")
        add_local_scores(ledger, 1, [local_score])
        add_analysis(ledger, 2, "score", "Van", {}, [SplitUse("gone", "superseded")], {}, "test")
        add_local_scores(ledger, 2, [local_score._replace(split="gone", digest="superseded")])
    rows = query(workspace_with_uploads.ws, "history", "vAN")
    assert [(row["measured_by"], row["submission"], row["score"], row["verdict"]) for row in rows] == [
        ("server", "v1", 0.1, "first"),
        ("server", "v2", 0.3, "better"),
        ("server", "v/3", 0.25, "worse"),
        ("local", "v2", 0.5, None),
    ]
    assert (
        "-0.050000" in cli("-C", workspace_with_uploads.ws.root, "ledger", "query", "history", "van").stdout
    )
    assert [row["role"] for row in query(workspace_with_uploads.ws, "history", "FRAMES")] == [
        "change",
        "control",
        "control",
    ]


def test_lineage_query_reaches_sources_and_terminates_on_cycle(workspace_with_uploads):
    last, middle, first = (
        get_component_id(workspace_with_uploads, name, "Van") for name in ("v/3", "v2", "v1")
    )
    rows = query(workspace_with_uploads.ws, "lineage", "v/3/van")
    assert [row["ancestor"] for row in rows[:2]] == [last, middle]
    assert {(row["ancestor"], row["source"]) for row in rows[2:]} == {
        (first, "v1"),
        (get_component_id(workspace_with_uploads, "v1", "Car"), "v1"),
    }
    assert query(workspace_with_uploads.ws, "lineage", last[:8].upper()) == rows
    with workspace_with_uploads.ws.database.write() as ledger:
        cyclic_lineage = Lineage(
            component=first, source="v/3", code_version="", inputs={"component:v/3/Van": last}
        )
        add_components(ledger, [], [cyclic_lineage])
    assert len(query(workspace_with_uploads.ws, "lineage", last)) == 5
    assert workspace_with_uploads.count_rows(f"component_lineage WHERE component = '{last}'") == 5


def test_failed_query_lists_changes_rejections_and_dropped_hypotheses(workspace_with_uploads):
    workspace_with_uploads.import_submission("broken", toy.make_predictions(seed=1))
    api.record(workspace_with_uploads.ws, "broken", rejected="no declaration")
    with workspace_with_uploads.ws.database.write() as ledger:
        for note in ("first", "queued again, which is no failure"):
            add_hypothesis(ledger, Hypothesis(part="Car", source="v1", stages=[{"op": "rerank"}], note=note))
        drop_hypothesis(ledger, 2, "lost locally")
    rows = query(workspace_with_uploads.ws, "failed")
    assert [(row["outcome"], row["stages"] and row["stages"][0]["op"], row["reason"]) for row in rows] == [
        ("worse", "resize", None),
        ("rejected", None, "no declaration"),
        ("dropped", "rerank", "lost locally"),
    ]
    assert query(workspace_with_uploads.ws, "failed", "car") == rows[2:]


def test_external_connection_can_read_every_listed_view(workspace_with_uploads):
    views = [row["view"] for row in query(workspace_with_uploads.ws)]
    with duckdb.connect(workspace_with_uploads.ws.database.path, read_only=True) as connection:
        counts = {view: len(connection.sql(f"FROM {view}").fetchall()) for view in views}
        realism = connection.sql("SELECT score FROM best_parts WHERE part = 'frames'").fetchall()[0][0]
    assert counts == {view: workspace_with_uploads.count_rows(view) for view in views}
    assert realism == make_scores()["score_realism"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["bets"], "Did you mean 'best'"),
        (["history"], "query history CLASS"),
        (["history", "Vann"], "Did you mean 'Van'"),
        (["lineage", "abc"], "8 or more"),
        (["lineage", "v11/Van"], "Did you mean 'v1'"),
        (["retracted", "one"], "not a finding's number"),
    ],
)
def test_invalid_query_error_gives_cause(workspace_fixture, cli, arguments, cause):
    workspace_fixture.import_submission("v1")
    assert cause in cli("-C", workspace_fixture.ws.root, "ledger", "query", *arguments, status=1).stderr
