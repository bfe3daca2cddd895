-- A commit holds its shards' fences shared, and a new owner takes one alone. They are advisory
-- locks, which write nothing. Shards share them beyond 128, to spare the server's table of locks.
-- Nodes of other revisions take the same locks, so these two results belong to the stored format.
CREATE FUNCTION fence_space() RETURNS integer LANGUAGE sql STABLE
AS $$ SELECT 'shards'::regclass::oid::integer $$;

CREATE FUNCTION fence(shard bigint) RETURNS integer LANGUAGE sql IMMUTABLE
AS $$ SELECT (shard % 128)::integer $$;

-- Every commit holds this one shared, and whoever changes the row of encryption keys holds it alone.
CREATE FUNCTION key_fence() RETURNS integer LANGUAGE sql IMMUTABLE AS $$ SELECT 128 $$;

-- A refusal's detail is its kind, the place of the culprit in its array, and what was found.
CREATE FUNCTION refuse(kind text, place bigint, found bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    RAISE SQLSTATE 'AI001' USING MESSAGE = 'commit refused', DETAIL = concat_ws(' ', $1, $2, $3);
END $$;

-- Rows are found by "= ANY", or by a lateral subquery that OFFSET 0 keeps from becoming a join.
-- Either way the batch drives the index, whatever the planner believes of the table's size.
-- A culprit is found by NOT IN, which hashes the batch where "<> ALL" would search it for each row.
CREATE PROCEDURE write(
    writer bytea, number bigint, channel text, sender text,
    owned bigint[], epochs bigint[], removals bytea[],
    new_ids bytea[], streams bytea[], expected_seqs bigint[], last_seqs bigint[],
    new_events bytea[], summaries bytea[], trim_streams bytea[], trim_seqs bigint[],
    dropped_keys bytea[], put_keys bytea[], put_values bytea[],
    consumed_shards bigint[], consumed_positions bigint[], post_shards bigint[], posts bytea[],
    key_state bytea[], staged bytea[], staged_bytes bigint, settings text
) LANGUAGE plpgsql AS $$
DECLARE
    creations integer := cardinality(new_ids);
    done bytea[];
    taken bigint[];
BEGIN
    -- Through a pooler there is no session to hold the settings. The fences below need each
    -- statement to take a new snapshot, and only a new transaction can choose that.
    IF settings <> '' THEN
        COMMIT;
        SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
        PERFORM set_config(key, value, true) FROM json_each_text(settings::json);
    END IF;

    UPDATE writers SET settled = number, made = number, last_used = now()
    WHERE id = writer AND settled < number;
    IF NOT FOUND THEN
        INSERT INTO writers VALUES (writer, number, number, now()) ON CONFLICT (id)
        DO UPDATE SET settled = number, made = number, last_used = now()
        WHERE writers.settled < number;
        IF NOT FOUND THEN
            RAISE 'this commit was given up before it arrived';
        END IF;
        DELETE FROM writers WHERE id = ANY (ARRAY(
            SELECT id FROM writers WHERE last_used < now() - interval '1 day'
            FOR UPDATE SKIP LOCKED));
    END IF;

    -- It is empty, or else holds that row's key and the value that the commit expects there.
    IF key_state[1] = ANY (put_keys) THEN
        PERFORM pg_advisory_xact_lock(fence_space(), key_fence());
    ELSE
        PERFORM pg_advisory_xact_lock_shared(fence_space(), key_fence());
    END IF;
    IF key_state[2] <> coalesce((SELECT value FROM entries WHERE key = key_state[1]), '') THEN
        PERFORM refuse('keys', 1, NULL);
    END IF;

    IF cardinality(owned) > 0 THEN
        PERFORM count(pg_advisory_xact_lock_shared(fence_space(), fence(shard)))
        FROM unnest(owned) AS shard;
        -- A statement of its own, so that its snapshot is taken behind the fences.
        IF epochs <> ARRAY(SELECT epoch FROM shards WHERE shard = ANY (owned) ORDER BY shard) THEN
            PERFORM refuse('epoch', u.place, s.epoch)
            FROM unnest(owned, epochs) WITH ORDINALITY AS u (shard, epoch, place)
            LEFT JOIN shards AS s USING (shard) WHERE s.epoch IS DISTINCT FROM u.epoch;
        END IF;
    END IF;

    IF staged_bytes > 0 THEN
        WITH claimed AS (
            UPDATE pieces SET spare_from = NULL WHERE reference = ANY (staged)
            RETURNING octet_length(data) AS size)
        SELECT staged_bytes - coalesce(sum(size), 0) INTO staged_bytes FROM claimed;
        IF staged_bytes <> 0 THEN
            RAISE 'the large values that were sent ahead of this commit are gone';
        END IF;
    END IF;

    IF cardinality(removals) > 0 THEN
        WITH gone AS (DELETE FROM heads WHERE id = ANY (removals) RETURNING stream)
        SELECT array_agg(stream) INTO done FROM gone;
        DELETE FROM chunks WHERE stream = ANY (done);
    END IF;

    -- The appends that create a stream come first in their arrays.
    IF creations > 0 THEN
        WITH created AS (
            INSERT INTO heads (id, stream, last_seq, summary)
            SELECT * FROM unnest(
                new_ids, streams[:creations], last_seqs[:creations], summaries[:creations])
            ORDER BY 1 ON CONFLICT DO NOTHING RETURNING stream)
        SELECT coalesce(array_agg(stream), '{}') INTO done FROM created;
        IF cardinality(done) < creations THEN
            PERFORM refuse(
                CASE WHEN EXISTS (SELECT FROM heads WHERE id = u.id OFFSET 0)
                    THEN 'id' ELSE 'seq' END,
                place, (SELECT last_seq FROM heads WHERE stream = u.stream))
            FROM unnest(new_ids, streams[:creations]) WITH ORDINALITY AS u (id, stream, place)
            WHERE u.stream NOT IN (SELECT unnest(done));
        END IF;
    END IF;

    IF cardinality(streams) > creations THEN
        WITH updated AS (
            UPDATE heads AS h SET last_seq = u.last_seq, summary = u.summary
            FROM unnest(streams, expected_seqs, last_seqs, summaries)
                    AS u (stream, expected, last_seq, summary),
                LATERAL (SELECT ctid FROM heads WHERE stream = u.stream OFFSET 0) AS place
            WHERE u.expected > 0 AND h.ctid = place.ctid AND h.last_seq = u.expected
            RETURNING h.stream)
        SELECT coalesce(array_agg(stream), '{}') INTO done FROM updated;
        IF cardinality(done) < cardinality(streams) - creations THEN
            PERFORM refuse('seq', place, h.last_seq)
            FROM unnest(streams, expected_seqs) WITH ORDINALITY AS u (stream, expected, place)
            LEFT JOIN LATERAL (SELECT last_seq FROM heads WHERE stream = u.stream OFFSET 0) AS h
                ON true
            WHERE place > creations AND u.stream NOT IN (SELECT unnest(done))
                AND h.last_seq IS DISTINCT FROM expected;
            -- Another commit has moved the row, but changed only its summary.
            RAISE serialization_failure;
        END IF;
    END IF;

    IF cardinality(streams) > 0 THEN
        INSERT INTO chunks (stream, last_seq, events)
        SELECT stream, last_seq, events FROM unnest(streams, expected_seqs, last_seqs, new_events)
            AS u (stream, expected, last_seq, events)
        WHERE last_seq > expected;
    END IF;

    IF cardinality(trim_streams) > 0 THEN
        DELETE FROM chunks WHERE ctid = ANY (ARRAY(
            SELECT old.ctid FROM unnest(trim_streams, trim_seqs) AS u (stream, seq), LATERAL (
                SELECT ctid FROM chunks WHERE stream = u.stream AND last_seq < u.seq OFFSET 0
            ) AS old));
    END IF;

    IF cardinality(dropped_keys) > 0 THEN
        DELETE FROM entries WHERE key = ANY (dropped_keys);
    END IF;
    IF cardinality(put_keys) > 0 THEN
        INSERT INTO entries SELECT * FROM unnest(put_keys, put_values) ORDER BY 1
        ON CONFLICT (key) DO UPDATE SET value = excluded.value;
    END IF;

    IF cardinality(consumed_positions) > 0 THEN
        WITH gone AS (
            DELETE FROM inbox WHERE ctid = ANY (ARRAY(
                SELECT mail.ctid
                FROM unnest(consumed_shards, consumed_positions) AS u (shard, position), LATERAL (
                    SELECT ctid FROM inbox WHERE shard = u.shard AND position = u.position OFFSET 0
                ) AS mail))
            RETURNING position)
        SELECT coalesce(array_agg(position), '{}') INTO taken FROM gone;
        IF cardinality(taken) < cardinality(consumed_positions) THEN
            PERFORM refuse('message', place, NULL)
            FROM unnest(consumed_positions) WITH ORDINALITY AS u (position, place)
            WHERE u.position NOT IN (SELECT unnest(taken));
        END IF;
    END IF;
    IF cardinality(posts) > 0 THEN
        INSERT INTO inbox (shard, message) SELECT * FROM unnest(post_shards, posts);
    END IF;

    -- Left to itself the server would commit at the client's next message, holding every lock
    -- for as long as a client that froze just before it.
    COMMIT;

    -- Transactions that notify commit one at a time, so this one has nothing to sync.
    IF cardinality(posts) > 0 OR cardinality(consumed_positions) > 0 THEN
        PERFORM pg_notify(channel, sender);
        COMMIT;
    END IF;
END $$;

-- Whether a commit was made. It waits for one that is running, and bars one that is on its way.
CREATE FUNCTION settle(writer bytea, number bigint) RETURNS boolean LANGUAGE sql AS $$
    INSERT INTO writers VALUES (writer, number, 0, now())
    ON CONFLICT (id) DO UPDATE SET settled = greatest(writers.settled, number), last_used = now()
    RETURNING made = number
$$;

-- Deletes about so many bytes of spare pieces, and waits for nobody.
CREATE FUNCTION sweep_pieces(bytes bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    place tid;
    size integer;
BEGIN
    LOCK pieces IN ROW EXCLUSIVE MODE NOWAIT;
    FOR place, size IN
        SELECT ctid, octet_length(data) FROM pieces WHERE spare_from <= now()
        ORDER BY spare_from FOR UPDATE SKIP LOCKED
    LOOP
        DELETE FROM pieces WHERE ctid = place;
        bytes := bytes - greatest(size, 1024);
        EXIT WHEN bytes <= 0;
    END LOOP;
EXCEPTION WHEN lock_not_available THEN
END $$;

-- It sweeps more than it adds, so that spare pieces cannot pile up however fast they come.
CREATE FUNCTION stage_pieces(wholes bytea[], starts bigint[], parts bytea[])
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM sweep_pieces(2 * sum(greatest(octet_length(part), 1024))) FROM unnest(parts) AS part;
    INSERT INTO pieces (reference, start, data, spare_from)
    SELECT *, now() + interval '1 day' FROM unnest(wholes, starts, parts) ON CONFLICT DO NOTHING;
END $$;

CREATE FUNCTION read_chunks(wanted bytea, from_seq bigint, max_bytes bigint)
RETURNS TABLE (seq bigint, data bytea) LANGUAGE plpgsql STABLE AS $$
BEGIN
    FOR seq, data IN
        SELECT last_seq, events FROM chunks
        WHERE stream = wanted AND last_seq >= from_seq ORDER BY last_seq
    LOOP
        RETURN NEXT;
        max_bytes := max_bytes - octet_length(data);
        EXIT WHEN max_bytes <= 0;
    END LOOP;
END $$;
