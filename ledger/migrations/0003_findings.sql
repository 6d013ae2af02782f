-- What a drafted finding rests on; its latest row holds. `revision` is one that the engine wrote, and
-- `comparison` words the two figures as they then stood, so that a change in either shows cheaply.
CREATE TABLE drafts (
    id INTEGER PRIMARY KEY,
    number INTEGER NOT NULL,
    revision INTEGER NOT NULL,
    submission_id INTEGER NOT NULL,
    part VARCHAR NOT NULL,
    score DOUBLE NOT NULL,
    tolerance DOUBLE NOT NULL,
    against_id INTEGER NOT NULL,
    comparison VARCHAR NOT NULL,
    created_at TIMESTAMP NOT NULL
);

-- A retraction repeats the wording before it, so the wording decides what counts as drafted.
CREATE VIEW finding_revisions AS
SELECT *, EXISTS (
    FROM drafts JOIN findings AS written USING (number, revision)
    WHERE written.number = findings.number AND written.text = findings.text AND NOT written.retracted
) AS drafted
FROM findings;

CREATE OR REPLACE VIEW current_findings AS
SELECT * FROM finding_revisions QUALIFY revision = max(revision) OVER (PARTITION BY number);

-- Each part of each accepted upload. The realism formula needs the track, so the engine hands its results
-- over in the variable `realism`. Another program sees the realism that was reported.
CREATE VIEW part_scores AS
WITH computed AS (
    SELECT unnest(
        coalesce(getvariable('realism')::VARCHAR, '[]')::JSON::STRUCT(id INTEGER, value DOUBLE, tolerance DOUBLE)[],
        recursive := true
    )
), reported AS (
    SELECT upload_id, part,
        max(value) FILTER (is_score) AS value,
        max(0.5 * pow(10, -decimals)) FILTER (is_score) AS tolerance
    FROM (SELECT *, part <> 'frames' OR metric = 'score_realism' AS is_score FROM measurements)
    WHERE part IS NOT NULL AND value IS NOT NULL
    GROUP BY upload_id, part
)
SELECT uploads.id AS upload, uploads.position, uploads.uploaded_on, uploads.valid, uploads.submission_id,
    submissions.name AS submission, parts.part, parts.component, components.measured_as,
    reported.upload_id IS NOT NULL AS mentioned,
    coalesce(computed.value, reported.value) AS score,
    coalesce(computed.tolerance, reported.tolerance) AS tolerance
FROM current_uploads AS uploads
JOIN submissions ON submissions.id = uploads.submission_id
JOIN submission_parts AS parts ON parts.submission_id = uploads.submission_id
JOIN components ON components.id = parts.component
LEFT JOIN reported ON reported.upload_id = uploads.id AND reported.part = parts.part
LEFT JOIN (SELECT *, 'frames' AS part FROM computed) AS computed
    ON computed.id = uploads.id AND computed.part = parts.part
WHERE uploads.accepted;

-- The most precise score of each measured component, from the upload at position `since` until a finer one.
CREATE VIEW known_scores AS
WITH counted AS (
    SELECT part, measured_as, position, score, tolerance,
        first(component) OVER so_far AS component,
        first(submission) OVER so_far AS submission,
        first(position) OVER so_far AS first_position,
        min(tolerance) OVER (so_far ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS finest_before
    FROM part_scores WHERE valid AND mentioned
    WINDOW so_far AS (PARTITION BY measured_as ORDER BY position)
)
SELECT part, measured_as, component, submission, first_position, score, tolerance, position AS since,
    lead(position) OVER (PARTITION BY measured_as ORDER BY position) AS until
FROM counted
WHERE position = first_position OR tolerance < coalesce(finest_before, 'infinity');

CREATE VIEW best_parts AS
SELECT part, score, component, submission FROM known_scores
WHERE until IS NULL AND score IS NOT NULL
QUALIFY row_number() OVER (PARTITION BY part ORDER BY score DESC, first_position) = 1;

-- engine/results/verdicts.py for all uploads at once, those of older ledgers too. A test keeps the two alike.
CREATE VIEW part_verdicts AS
WITH known AS MATERIALIZED (FROM known_scores),
placed AS MATERIALIZED (
    SELECT own.*, base.name AS base,
        coalesce(theirs.measured_as = own.measured_as, earlier.since IS NOT NULL) AS is_control,
        CASE WHEN is_control THEN earlier.score
            WHEN of_base.since IS NULL AND theirs.size = 0 THEN 0 ELSE of_base.score END AS direct_score,
        CASE WHEN is_control THEN earlier.tolerance ELSE coalesce(of_base.tolerance, 0) END AS direct_tolerance,
        CASE WHEN is_control THEN earlier.submission
            WHEN direct_score IS NOT NULL THEN base.name END AS direct_submission
    FROM part_scores AS own
    JOIN submissions ON submissions.id = own.submission_id
    LEFT JOIN current_submissions AS base ON base.id = submissions.base_id
    LEFT JOIN submission_parts AS base_parts ON base_parts.submission_id = base.id AND base_parts.part = own.part
    LEFT JOIN components AS theirs ON theirs.id = base_parts.component
    LEFT JOIN (FROM known WHERE until IS NULL) AS of_base ON of_base.measured_as = theirs.measured_as
    ASOF LEFT JOIN known AS earlier ON earlier.measured_as = own.measured_as AND earlier.since < own.position
    WHERE own.score IS NOT NULL
), best_before AS (
    SELECT upload, placed.part,
        arg_max(
            {'score': known.score, 'tolerance': known.tolerance, 'submission': known.submission},
            (known.score, -known.first_position)
        ) AS best
    FROM placed
    JOIN known ON known.part = placed.part AND known.since < placed.position
        AND coalesce(known.until, 2147483647) >= placed.position
    WHERE NOT is_control AND direct_score IS NULL AND known.score IS NOT NULL
    GROUP BY upload, placed.part
), compared AS (
    SELECT placed.*,
        coalesce(best.score, direct_score) AS before,
        coalesce(best.submission, direct_submission) AS against,
        tolerance + coalesce(best.tolerance, direct_tolerance) AS rounding
    FROM placed LEFT JOIN best_before USING (upload, part)
)
SELECT upload, position, uploaded_on, submission_id, submission, part, component,
    CASE WHEN is_control THEN 'control' ELSE 'change' END AS role,
    score, before, score - before AS gain, against,
    CASE WHEN NOT valid THEN 'unattributed'
        WHEN before IS NULL THEN 'first'
        WHEN is_control THEN 'held'
        WHEN abs(score - before) <= rounding * (1 - 1e-6) + 1e-14 THEN 'same'
        WHEN score > before THEN 'better' ELSE 'worse' END AS verdict
FROM compared;

CREATE VIEW part_history AS
SELECT part, 'server' AS measured_by, upload, position, uploaded_on AS day, submission, component, role, score,
    gain, against, verdict
FROM part_verdicts
UNION ALL BY NAME
SELECT part, 'local' AS measured_by, analysis_id AS analysis, analyses.created_at::DATE AS day,
    (
        SELECT arg_min(name, id) FROM current_submissions JOIN submission_parts ON submission_id = id
        WHERE submission_parts.component = scored.component
    ) AS submission,
    component, value AS score, split, fitted
FROM local_measurements AS scored
JOIN components ON components.id = component
JOIN current_analyses AS analyses ON analyses.id = analysis_id;

-- How each submission came by each part: the way its own build took, or else the first way known.
CREATE VIEW part_origins AS
WITH parts AS (
    SELECT submission_id, part, component, created_at,
        CASE WHEN how IN ('built', 'fallback') THEN recipe END AS built_by
    FROM submission_parts JOIN submissions ON id = submission_id
)
SELECT submission_id, part, parts.component, chosen.recipe, chosen.source, chosen.stages, chosen.inputs
FROM parts
ASOF LEFT JOIN (FROM lineage WHERE recipe IS NOT NULL) AS own
    ON own.component = parts.component AND own.recipe = parts.built_by AND own.created_at <= parts.created_at
JOIN (SELECT component, arg_min(id, (created_at, id)) AS id FROM lineage GROUP BY component) AS earliest
    ON earliest.component = parts.component
JOIN lineage AS chosen ON chosen.id = coalesce(own.id, earliest.id);

CREATE VIEW failed_attempts AS
SELECT 'change' AS kind, upload, submission, NULL::INTEGER AS hypothesis, part, verdict AS outcome, score, gain,
    against, source, stages, NULL::VARCHAR AS reason, uploaded_on AS day
FROM part_verdicts LEFT JOIN part_origins USING (submission_id, part)
WHERE verdict IN ('worse', 'same')
UNION ALL BY NAME
SELECT 'upload' AS kind, uploads.id AS upload, name AS submission, 'rejected' AS outcome,
    error_message AS reason, uploaded_on AS day
FROM current_uploads AS uploads JOIN submissions ON submissions.id = submission_id
WHERE NOT accepted
UNION ALL BY NAME
SELECT 'hypothesis' AS kind, id AS hypothesis, part, 'dropped' AS outcome, source, stages, reason,
    dropped.created_at::DATE AS day
FROM dropped_hypotheses AS dropped JOIN hypotheses ON id = hypothesis_id
WHERE NOT starts_with(reason, 'queued again as ');

CREATE VIEW component_inputs AS
SELECT DISTINCT component, entry.value AS input
FROM (SELECT component, unnest(map_entries(inputs::MAP(VARCHAR, VARCHAR))) AS entry FROM lineage)
WHERE starts_with(entry.key, 'component:');

-- A filter cannot reach into a recursive view, so one component's lineage is far quicker from this macro.
-- UNION drops the pairs that were reached before, which ends a cycle.
CREATE MACRO lineage_of(wanted) AS TABLE
WITH RECURSIVE edges AS MATERIALIZED (FROM component_inputs),
reached(component, ancestor) AS (
    SELECT id, id FROM components WHERE wanted IS NULL OR id = wanted
    UNION
    SELECT reached.component, edges.input FROM reached JOIN edges ON edges.component = reached.ancestor
)
SELECT reached.component, ancestor, part, source, recipe, stages, inputs, code_version, lineage.created_at
FROM reached
JOIN components ON components.id = ancestor
JOIN lineage ON lineage.component = ancestor;

CREATE VIEW component_lineage AS FROM lineage_of(NULL);

CREATE VIEW resting_on_retracted AS
WITH RECURSIVE latest AS MATERIALIZED (FROM current_findings),
citations AS MATERIALIZED (SELECT number, unnest(evidence::VARCHAR[]) AS cited FROM latest),
edges AS MATERIALIZED (FROM component_inputs),
shaken(finding, number, via) AS (
    SELECT number, number, NULL::VARCHAR FROM latest WHERE retracted
    UNION
    SELECT finding, citations.number, cited FROM shaken JOIN citations ON cited = 'finding:' || shaken.number
), proposed AS (
    SELECT DISTINCT shaken.finding, id, 'finding:' || number AS via, concat_ws(': ', part, note) AS detail
    FROM shaken JOIN hypotheses ON hypotheses.finding = number
), made(finding, component, via) AS (
    SELECT finding, component, 'hypothesis:' || id FROM proposed JOIN hypothesis_components ON hypothesis_id = id
    UNION
    SELECT finding, edges.component, via FROM made JOIN edges ON edges.input = made.component
), resting AS (
    SELECT finding, 'finding' AS kind, number::VARCHAR AS name, via, text AS detail
    FROM shaken JOIN latest USING (number) WHERE NOT retracted
    UNION ALL
    SELECT finding, 'hypothesis', id::VARCHAR, via, detail FROM proposed
    WHERE id NOT IN (SELECT hypothesis_id FROM dropped_hypotheses)
    UNION ALL
    SELECT finding, 'submission', name, via, part
    FROM made JOIN submission_parts USING (component) JOIN current_submissions ON id = submission_id
)
SELECT finding, reason, kind, name,
    string_agg(DISTINCT via, ', ' ORDER BY via) AS via, string_agg(DISTINCT detail, ', ' ORDER BY detail) AS detail
FROM resting JOIN latest ON latest.number = finding
GROUP BY finding, reason, kind, name;
