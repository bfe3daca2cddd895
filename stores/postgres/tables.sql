-- Format 1. Names are unqualified: each session's search_path is the store's schema.

CREATE TABLE aion_format (version integer NOT NULL, shard_count integer NOT NULL);

-- No indexed column is ever updated, and pages keep room, so updates leave the indexes alone.
CREATE TABLE heads (
    last_seq bigint NOT NULL,
    id bytea PRIMARY KEY,
    stream bytea NOT NULL UNIQUE,
    summary bytea NOT NULL
) WITH (fillfactor = 70, autovacuum_vacuum_scale_factor = 0.05);

CREATE TABLE chunks (
    last_seq bigint,
    stream bytea,
    events bytea NOT NULL,
    PRIMARY KEY (stream, last_seq)
) WITH (autovacuum_vacuum_scale_factor = 0.05);

-- Timers and messages are read from the end where the dead ones lie, so these two are vacuumed
-- early. Truncation would lock out commits, to free pages that are about to be needed again.
CREATE TABLE entries (key bytea PRIMARY KEY, value bytea NOT NULL) WITH (
    autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 5000,
    vacuum_truncate = false
);

CREATE TABLE inbox (
    shard bigint,
    position bigint GENERATED ALWAYS AS IDENTITY,
    message bytea NOT NULL,
    PRIMARY KEY (shard, position)
) WITH (
    autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000,
    autovacuum_vacuum_cost_delay = 0, vacuum_truncate = false
);

-- claim tells an owner who asks again, having lost the answer, from one who asks anew.
CREATE TABLE shards (
    shard bigint PRIMARY KEY,
    epoch bigint NOT NULL DEFAULT 0,
    claim bigint,
    owner text
) WITH (fillfactor = 50, vacuum_truncate = false);

CREATE TABLE members (
    id text PRIMARY KEY,
    label text NOT NULL,
    joined timestamptz NOT NULL,
    renewed timestamptz NOT NULL,
    lease interval NOT NULL
) WITH (fillfactor = 20, vacuum_truncate = false);

-- A writer numbers its commits. None up to settled can be made any more; made is the last that was.
CREATE TABLE writers (
    id bytea PRIMARY KEY,
    settled bigint NOT NULL,
    made bigint NOT NULL,
    used timestamptz NOT NULL
) WITH (fillfactor = 20, vacuum_truncate = false);

-- Unlogged, so that recovery from a crash and the promotion of a standby both leave it empty.
CREATE UNLOGGED TABLE recovery (one boolean PRIMARY KEY DEFAULT true, ended timestamptz NOT NULL);
INSERT INTO recovery (ended) VALUES ('-infinity');
