-- `uploads.position` is the order of recording. The view reassigns the same values in order of date, and within
-- one date in order of recording. Every view that orders uploads reads this `position`.
CREATE OR REPLACE VIEW current_uploads AS
WITH ranked AS MATERIALIZED (
    SELECT *,
        row_number() OVER (ORDER BY position) AS record_rank,
        row_number() OVER (ORDER BY uploaded_on, position) AS date_rank
    FROM uploads
    WHERE id NOT IN (SELECT record_id FROM supersessions WHERE kind = 'upload')
        AND submission_id IN (SELECT id FROM current_submissions)
)
SELECT ranked.* EXCLUDE (record_rank, date_rank) REPLACE (positions.position AS position),
    judged.valid, judged.reason AS invalid_because
FROM ranked
JOIN ranked AS positions ON positions.record_rank = ranked.date_rank
LEFT JOIN (
    SELECT * FROM attributions QUALIFY id = max(id) OVER (PARTITION BY upload_id)
) AS judged ON judged.upload_id = ranked.id;

-- The uploads that used the server's quota, including those of superseded submissions.
-- An upload precedes its first record, so `quota_day` (UTC) is never later than that record.
CREATE VIEW quota_uploads AS
SELECT id, submission_id, uploaded_on,
    least(uploaded_on, min(created_at) OVER (PARTITION BY position)::DATE) AS quota_day
FROM uploads
QUALIFY id = max(id) OVER (PARTITION BY position)
    AND id NOT IN (SELECT record_id FROM supersessions WHERE kind = 'upload');

-- The zips that each path has held, in order of `id`. A path inside the workspace is relative to its root.
CREATE TABLE zip_paths (
    id INTEGER PRIMARY KEY,
    path VARCHAR NOT NULL,
    zip_sha256 VARCHAR NOT NULL,
    created_at TIMESTAMP NOT NULL
);
