-- The frames stages of a recipe, as they were fitted. `key` is a hash of the stages and of all that they read.
-- `digest` names what they do to a frame, and is null if they leave a fair sample of it.
CREATE TABLE alignments (
    key VARCHAR NOT NULL,
    object VARCHAR NOT NULL,
    digest VARCHAR,
    source VARCHAR NOT NULL,
    stages JSON NOT NULL,
    inputs JSON NOT NULL,
    fills BOOLEAN NOT NULL,
    summary JSON NOT NULL,
    code_version VARCHAR NOT NULL,
    created_at TIMESTAMP NOT NULL
);
