-- Format 2. Names are unqualified: each statement's search_path is the store's schema.

CREATE TABLE aion_format (version integer NOT NULL, shard_count integer NOT NULL);

-- For each workflow id: its stream key, last sequence number and summary.
-- No indexed column is ever updated, and pages keep room, so updates leave the indexes alone.
CREATE TABLE heads (
    last_seq bigint NOT NULL,
    id bytea PRIMARY KEY,
    stream bytea NOT NULL UNIQUE,
    summary bytea NOT NULL
) WITH (fillfactor = 70, autovacuum_vacuum_scale_factor = 0.05);

-- For each commit to a stream: the events that it added.
CREATE TABLE chunks (
    last_seq bigint,
    stream bytea,
    events bytea NOT NULL,
    PRIMARY KEY (stream, last_seq)
) WITH (autovacuum_vacuum_scale_factor = 0.05);

-- An entry is a timer or a row of an index. The inbox has the messages to each shard's owner.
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

-- A large value's row holds a reference of 32 bytes, and the value is here. Pieces that no row refers
-- to, not yet or no longer, have a time from which they may be swept.
CREATE TABLE pieces (
    start bigint,
    spare_from timestamptz,
    reference bytea,
    data bytea NOT NULL,
    PRIMARY KEY (reference, start)
) WITH (vacuum_truncate = false);
CREATE INDEX ON pieces (spare_from) WHERE spare_from IS NOT NULL;

-- Deleting them here could outlast any statement's limit. The minute is for those who are reading.
CREATE FUNCTION spare_pieces() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format(
        'UPDATE %I.pieces SET spare_from = now() + ''1 minute'' WHERE reference = ($1).%I',
        TG_TABLE_SCHEMA, TG_ARGV[0]) USING OLD;
    RETURN NULL;
END $$;

CREATE TRIGGER spare_pieces AFTER DELETE ON chunks FOR EACH ROW
WHEN (octet_length(OLD.events) = 32 AND substr(OLD.events, 1, 8) = E'\\301pieces\\301')
EXECUTE FUNCTION spare_pieces('events');

CREATE TRIGGER spare_pieces AFTER DELETE ON entries FOR EACH ROW
WHEN (octet_length(OLD.value) = 32 AND substr(OLD.value, 1, 8) = E'\\301pieces\\301')
EXECUTE FUNCTION spare_pieces('value');

CREATE TRIGGER spare_replaced_pieces AFTER UPDATE ON entries FOR EACH ROW
WHEN (octet_length(OLD.value) = 32 AND substr(OLD.value, 1, 8) = E'\\301pieces\\301'
    AND OLD.value <> NEW.value)
EXECUTE FUNCTION spare_pieces('value');

CREATE TRIGGER spare_pieces AFTER DELETE ON inbox FOR EACH ROW
WHEN (octet_length(OLD.message) = 32
    AND substr(OLD.message, 1, 8) = E'\\301pieces\\301')
EXECUTE FUNCTION spare_pieces('message');

-- claim tells an owner who asks again, having lost the answer, from one who asks anew.
CREATE TABLE shards (
    shard bigint PRIMARY KEY,
    epoch bigint NOT NULL DEFAULT 0,
    claim bigint,
    owner text
) WITH (fillfactor = 50, vacuum_truncate = false);

-- For each node: its lease. Swept once that has run out and its shards are taken.
CREATE TABLE members (
    id text PRIMARY KEY,
    label text NOT NULL,
    joined timestamptz NOT NULL,
    renewed timestamptz NOT NULL,
    lease interval NOT NULL,
    -- The process id of the session that last renewed, and how long the lease outlasts that session.
    backend int,
    short_lease interval
) WITH (fillfactor = 20, vacuum_truncate = false);

-- A writer numbers its commits. None up to settled can be made any more; made is the last that was.
-- Its row is removed when it closes, or swept after a day.
CREATE TABLE writers (
    id bytea PRIMARY KEY,
    settled bigint NOT NULL,
    made bigint NOT NULL,
    last_used timestamptz NOT NULL
) WITH (fillfactor = 20, vacuum_truncate = false);

-- When the server last came back from a crash.
-- Unlogged, so that recovery from a crash and the promotion of a standby both leave it empty.
CREATE UNLOGGED TABLE recovery (one boolean PRIMARY KEY DEFAULT true, ended timestamptz NOT NULL);
INSERT INTO recovery (ended) VALUES ('-infinity');
