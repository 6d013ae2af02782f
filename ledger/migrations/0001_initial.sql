-- Rows are only ever inserted. Times are UTC. A column called `object` names a file in the store.

CREATE TABLE schema_migrations (
    version INTEGER PRIMARY KEY,
    name VARCHAR NOT NULL,
    created_at TIMESTAMP NOT NULL
);

CREATE TABLE supersessions (
    kind VARCHAR NOT NULL CHECK (kind IN ('source', 'submission', 'upload', 'fingerprints')),
    record_id INTEGER NOT NULL,
    reason VARCHAR NOT NULL,
    created_at TIMESTAMP NOT NULL
);

CREATE TABLE sources (
    id INTEGER PRIMARY KEY,
    name VARCHAR NOT NULL,
    kind VARCHAR NOT NULL,
    digest VARCHAR NOT NULL,
    origin VARCHAR NOT NULL,
    details JSON NOT NULL,
    created_at TIMESTAMP NOT NULL
);

-- A file of a large source stays at `path`, outside the store; `object` then only holds its hash.
CREATE TABLE source_files (
    source_id INTEGER NOT NULL,
    position INTEGER NOT NULL,
    key VARCHAR NOT NULL,
    object VARCHAR NOT NULL,
    size BIGINT NOT NULL,
    path VARCHAR
);

CREATE TABLE components (
    id VARCHAR PRIMARY KEY,
    part VARCHAR NOT NULL,
    measured_as VARCHAR NOT NULL,
    object VARCHAR NOT NULL,
    size BIGINT NOT NULL,
    created_at TIMESTAMP NOT NULL
);

-- The same bytes can be reached in several ways, so a component can have several rows.
CREATE TABLE lineage (
    id VARCHAR PRIMARY KEY,
    component VARCHAR NOT NULL,
    recipe VARCHAR,
    source VARCHAR NOT NULL,
    stages JSON NOT NULL,
    inputs JSON NOT NULL,
    derived JSON NOT NULL,
    trace VARCHAR,  -- an object: hashes of points that frames were made from, to check them by later
    code_version VARCHAR NOT NULL,
    created_at TIMESTAMP NOT NULL
);

CREATE TABLE submissions (
    id INTEGER PRIMARY KEY,
    name VARCHAR NOT NULL,
    zip_sha256 VARCHAR NOT NULL,
    zip_object VARCHAR,
    base_id INTEGER,
    recipe VARCHAR,
    recipe_text VARCHAR,
    declaration VARCHAR,
    created_at TIMESTAMP NOT NULL
);

CREATE TABLE submission_parts (
    submission_id INTEGER NOT NULL,
    part VARCHAR NOT NULL,
    component VARCHAR NOT NULL,
    how VARCHAR NOT NULL
);

-- A correction keeps the `position` of the upload that it replaces.
CREATE TABLE uploads (
    id INTEGER PRIMARY KEY,
    position INTEGER NOT NULL,
    submission_id INTEGER NOT NULL,
    uploaded_on DATE NOT NULL,
    accepted BOOLEAN NOT NULL,
    error_message VARCHAR,
    reported VARCHAR NOT NULL,
    created_at TIMESTAMP NOT NULL
);

-- `part` and `component` are null for a figure of the whole upload; `value` for a class without truth.
CREATE TABLE measurements (
    upload_id INTEGER NOT NULL,
    metric VARCHAR NOT NULL,
    part VARCHAR,
    component VARCHAR,
    value DOUBLE,
    decimals INTEGER
);

-- An upload is judged again when a record that it was compared with is superseded.
CREATE TABLE attributions (
    id INTEGER PRIMARY KEY,
    upload_id INTEGER NOT NULL,
    valid BOOLEAN NOT NULL,
    reason VARCHAR,
    created_at TIMESTAMP NOT NULL
);

CREATE TABLE frame_accesses (
    frame VARCHAR NOT NULL,
    origin VARCHAR NOT NULL,
    purpose VARCHAR NOT NULL,
    allowed BOOLEAN NOT NULL,
    reason VARCHAR,
    created_at TIMESTAMP NOT NULL
);

CREATE TABLE fingerprint_sets (
    object VARCHAR NOT NULL,
    forbidden BOOLEAN NOT NULL,
    source_id INTEGER,
    frames JSON NOT NULL,
    sizes JSON NOT NULL,
    stride INTEGER NOT NULL,
    created_at TIMESTAMP NOT NULL
);

CREATE TABLE guard_checks (
    guard VARCHAR NOT NULL,
    subject VARCHAR NOT NULL,
    against VARCHAR,
    result VARCHAR NOT NULL,
    created_at TIMESTAMP NOT NULL
);

-- One row for each revision.
CREATE TABLE findings (
    number INTEGER NOT NULL,
    revision INTEGER NOT NULL,
    text VARCHAR NOT NULL,
    evidence JSON NOT NULL,
    retracted BOOLEAN NOT NULL,
    reason VARCHAR,
    created_at TIMESTAMP NOT NULL,
    PRIMARY KEY (number, revision)
);

CREATE VIEW current_sources AS
SELECT * FROM sources WHERE id NOT IN (SELECT record_id FROM supersessions WHERE kind = 'source');

CREATE VIEW current_submissions AS
SELECT * FROM submissions WHERE id NOT IN (SELECT record_id FROM supersessions WHERE kind = 'submission');

CREATE VIEW current_uploads AS
SELECT uploads.*, judged.valid, judged.reason AS invalid_because
FROM uploads
LEFT JOIN (
    SELECT * FROM attributions QUALIFY id = max(id) OVER (PARTITION BY upload_id)
) AS judged ON judged.upload_id = uploads.id
WHERE uploads.id NOT IN (SELECT record_id FROM supersessions WHERE kind = 'upload')
    AND submission_id IN (SELECT id FROM current_submissions);

CREATE VIEW current_measurements AS
SELECT submissions.name AS submission, current_uploads.uploaded_on, current_uploads.valid, measurements.*
FROM measurements
JOIN current_uploads ON current_uploads.id = upload_id
JOIN submissions ON submissions.id = submission_id;

CREATE VIEW current_findings AS
SELECT * FROM findings QUALIFY revision = max(revision) OVER (PARTITION BY number);
