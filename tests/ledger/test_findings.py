import duckdb
import pytest

from engine import api
from engine.operations import ledger_records
from ledger import migration
from ledger.analyses import add_analysis
from ledger.hypotheses import Hypothesis, add_hypothesis, add_hypothesis_components, drop_hypothesis
from tests.support.workspace import make_scores


def search_numbers(workspace_fixture, *words):
    return [finding.number for finding in ledger_records.search_findings(workspace_fixture.ws, words)]


def test_search_matches_all_words_literally_in_any_revision(workspace_fixture):
    api.add_finding(workspace_fixture.ws, "Re-centring hurts Car by 5%", ["model"])
    api.add_finding(workspace_fixture.ws, "Straße: keep_both helps Van")
    api.add_finding(workspace_fixture.ws, "keepXboth is 'quoted' for Car")
    api.correct_finding(workspace_fixture.ws, 1, "It hurts vehicles", "Van too")
    assert search_numbers(workspace_fixture, "CAR") == [1, 3]
    assert (
        search_numbers(workspace_fixture, "van", "hurts")
        == search_numbers(workspace_fixture, "hurts  van")
        == search_numbers(workspace_fixture, "MODEL")
        == [1]
    )
    assert (
        search_numbers(workspace_fixture, "keep_both") == search_numbers(workspace_fixture, "STRASSE") == [2]
    )
    assert search_numbers(workspace_fixture, "%") == [1]
    assert search_numbers(workspace_fixture, "'quoted'") == [3]
    assert (
        search_numbers(workspace_fixture, ".*")
        == search_numbers(workspace_fixture, "[")
        == search_numbers(workspace_fixture, "car", "nowhere")
        == []
    )
    assert ledger_records.search_findings(workspace_fixture.ws, "re-centring")[0].text == "It hurts vehicles"
    with pytest.raises(api.InputError, match="nothing to search"):
        search_numbers(workspace_fixture, " ")


def test_show_lists_every_revision(workspace_fixture, cli):
    api.add_finding(workspace_fixture.ws, "first wording", ["model"])
    api.correct_finding(workspace_fixture.ws, 1, "second wording", "unclear")
    api.retract_finding(workspace_fixture.ws, 1, "wrong")
    revisions = cli("-C", workspace_fixture.ws.root, "findings", "show", 1, "--json")
    assert [
        (revision["text"], revision["reason"], revision["retracted"], revision["drafted"])
        for revision in revisions
    ] == [
        ("first wording", None, False, False),
        ("second wording", "unclear", False, False),
        ("second wording", "wrong", True, False),
    ]
    text = cli("-C", workspace_fixture.ws.root, "findings", "show", 1).stdout
    assert all(words in text for words in ("first wording", "corrected: unclear", "retracted: wrong"))
    assert "no finding" in cli("-C", workspace_fixture.ws.root, "findings", "show", 10**40, status=1).stderr


def test_only_current_findings_and_analyses_can_be_cited(workspace_fixture):
    with workspace_fixture.ws.database.write() as ledger:
        add_analysis(ledger, 7, "sweep", "Van", {}, [], {}, "test")
    api.add_finding(workspace_fixture.ws, "one")
    cited = api.add_finding(workspace_fixture.ws, "two", ["Finding:01", "analysis:7"])
    assert cited.evidence == ["finding:1", "analysis:7"]
    api.retract_finding(workspace_fixture.ws, 1, "a mistake")
    error_by_evidence = {
        "finding:1": "a mistake",
        "finding:3": "no finding 3",
        "analysis:8": "no analysis",
        "finding:x": "like",
    }
    for evidence, cause in error_by_evidence.items():
        with pytest.raises(api.InputError, match=cause):
            api.add_finding(workspace_fixture.ws, "three", [evidence])
    assert len(api.list_findings(workspace_fixture.ws)) == 2


def test_retraction_lists_transitive_dependents(workspace_fixture, cli):
    workspace_fixture.import_submission("v1")
    probe = workspace_fixture.build_recipe(
        'base = "v1"\nclasses.Van.stages = [{ op = "resize", length = 1.1 }]', name="probe"
    )
    workspace_fixture.build_recipe(
        'base = "probe"\nclasses.Van.stages = [{ op = "resize", width = 1.1, again = true }]', name="on-top"
    )
    workspace_fixture.build_recipe(
        'base = "v1"\nclasses.Car.stages = [{ op = "resize", width = 1.1 }]', name="apart"
    )
    for text, evidence in (("a", []), ("b", ["finding:1"]), ("c", ["finding:2", "finding:1"]), ("d", [])):
        api.add_finding(workspace_fixture.ws, text, evidence)
    with workspace_fixture.ws.database.write() as ledger:
        for number, finding in enumerate((3, 4, 1)):
            add_hypothesis(ledger, Hypothesis(part="Van", source=str(number), stages=[], finding=finding))
        drop_hypothesis(ledger, 3, "no time")
        add_hypothesis_components(ledger, {1: probe.parts["Van"].component})
    assert ledger_records.query(workspace_fixture.ws, "retracted") == []

    message = cli("-C", workspace_fixture.ws.root, "findings", "retract", 1, "--reason", "wrong").stderr
    assert "finding 2, finding 3, hypothesis 1, submission probe, submission on-top." in message
    assert [
        (row["kind"], row["name"], row["via"])
        for row in ledger_records.query(workspace_fixture.ws, "retracted", "1")
    ] == [
        ("finding", "2", "finding:1"),
        ("finding", "3", "finding:1, finding:2"),
        ("hypothesis", "1", "finding:3"),
        ("submission", "probe", "hypothesis:1"),
        ("submission", "on-top", "hypothesis:1"),
    ]
    with pytest.raises(api.InputError, match="not retracted"):
        ledger_records.query(workspace_fixture.ws, "retracted", "4")
    assert [
        dependent.name for dependent in api.retract_finding(workspace_fixture.ws, 4, "also wrong").resting
    ] == ["2"]


def test_first_schema_ledger_migrates_without_data_loss(workspace_fixture, monkeypatch):
    workspace_fixture.import_submission("v1")
    workspace_fixture.record_scores("v1", make_scores(van=0.1))
    workspace_fixture.build_recipe(
        'base = "v1"\nclasses.Van.stages = [{ op = "resize", length = 1.1 }]', name="v2"
    )
    workspace_fixture.record_scores("v2", make_scores(van=0.05))
    api.add_finding(workspace_fixture.ws, "longer vans lose", ["v2"])
    api.correct_finding(workspace_fixture.ws, 1, "longer vans lose AP", "clearer")

    path, first_migration = workspace_fixture.ws.database.path, migration.load_migrations()[:1]
    newer_path = path.rename(workspace_fixture.directory / "newer.duckdb")
    with monkeypatch.context() as patch:
        patch.setattr(migration, "load_migrations", lambda: first_migration)
        workspace_fixture.ws.database.create_file()
    with duckdb.connect(path) as connection:
        tables = {name for (name,) in connection.sql("SELECT table_name FROM duckdb_tables()").fetchall()}
        assert "drafts" not in tables
        connection.execute(f"ATTACH '{newer_path}' AS newer (READ_ONLY)")
        tables.remove("schema_migrations")
        for table in tables:
            connection.execute(f"INSERT INTO {table} FROM newer.{table}")
        counts = {table: connection.sql(f"SELECT count(*) FROM {table}").fetchall()[0][0] for table in tables}

    (finding,) = api.list_findings(workspace_fixture.ws)
    assert (finding.text, finding.revision, finding.drafted) == ("longer vans lose AP", 2, False)
    assert {table: workspace_fixture.count_rows(table) for table in tables} == counts
    assert workspace_fixture.count_rows("schema_migrations") == len(migration.load_migrations())
    (failed,) = ledger_records.query(workspace_fixture.ws, "failed")
    assert (failed["submission"], failed["outcome"], failed["stages"][0]["length"]) == ("v2", "worse", 1.1)
    assert api.check(workspace_fixture.ws).ok
