CREATE TABLE analyses (
    id INTEGER PRIMARY KEY,
    kind VARCHAR NOT NULL,
    subject VARCHAR NOT NULL,
    result JSON NOT NULL,
    inputs JSON NOT NULL,
    code_version VARCHAR NOT NULL,
    created_at TIMESTAMP NOT NULL
);

-- `digest` is null for a split outside the workspace, whose scores were typed in.
CREATE TABLE analysis_splits (
    analysis_id INTEGER NOT NULL,
    split VARCHAR NOT NULL,
    digest VARCHAR,
    fitted BOOLEAN NOT NULL
);

-- `geometry` and `ranking` hash what decides each, so two rows show which kind of change lies between them.
CREATE TABLE local_measurements (
    analysis_id INTEGER NOT NULL,
    component VARCHAR NOT NULL,
    split VARCHAR NOT NULL,
    digest VARCHAR,
    value DOUBLE NOT NULL,
    objects_per_frame DOUBLE,
    fitted BOOLEAN NOT NULL,
    geometry VARCHAR NOT NULL,
    ranking VARCHAR NOT NULL
);

CREATE TABLE superseded_analyses (
    analysis_id INTEGER PRIMARY KEY,
    reason VARCHAR NOT NULL,
    created_at TIMESTAMP NOT NULL
);

-- An analysis also stops counting when one of its splits is superseded, or was last refused by the gate.
CREATE VIEW current_analyses AS
SELECT * FROM analyses WHERE id NOT IN (
    SELECT analysis_id FROM superseded_analyses
    UNION ALL
    SELECT analysis_id FROM analysis_splits
    WHERE digest IS NOT NULL AND digest NOT IN (SELECT digest FROM current_sources) OR digest IN (
        SELECT subject FROM guard_checks WHERE guard = 'source passes the gate'
        GROUP BY subject HAVING arg_max(result, created_at) <> 'passed'
    )
);

-- `sources` gives the name and digest that each role of a hypothesis stood for when it was queued.
CREATE TABLE hypotheses (
    id INTEGER PRIMARY KEY,
    part VARCHAR NOT NULL,
    source VARCHAR NOT NULL,
    stages JSON NOT NULL,
    sources JSON NOT NULL,
    fitted_on JSON NOT NULL,
    confirmed_on JSON NOT NULL,
    gain DOUBLE,
    split VARCHAR,
    note VARCHAR,
    analysis_id INTEGER,
    finding INTEGER,
    created_at TIMESTAMP NOT NULL
);

CREATE TABLE dropped_hypotheses (
    hypothesis_id INTEGER PRIMARY KEY,
    reason VARCHAR NOT NULL,
    created_at TIMESTAMP NOT NULL
);

-- The component that a hypothesis gave on the test frames.
CREATE TABLE hypothesis_components (
    hypothesis_id INTEGER NOT NULL,
    component VARCHAR NOT NULL,
    created_at TIMESTAMP NOT NULL,
    PRIMARY KEY (hypothesis_id, component)
);

-- A class's latest row holds.
CREATE TABLE freezes (
    id INTEGER PRIMARY KEY,
    part VARCHAR NOT NULL,
    frozen BOOLEAN NOT NULL,
    reason VARCHAR NOT NULL,
    created_at TIMESTAMP NOT NULL
);

CREATE VIEW frozen_classes AS
SELECT part, reason, created_at FROM freezes QUALIFY id = max(id) OVER (PARTITION BY part) AND frozen;
