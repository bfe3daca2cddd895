-- Nobody could renew while the server was away, so every lease runs afresh from its return.
CREATE FUNCTION serving_since() RETURNS timestamptz LANGUAGE plpgsql AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM recovery) THEN
        INSERT INTO recovery (ended) VALUES (clock_timestamp()) ON CONFLICT DO NOTHING;
    END IF;
    RETURN greatest(pg_postmaster_start_time(), (SELECT ended FROM recovery));
END $$;

-- Whether its short lease has run out, and the session in which it last renewed has ended.
-- The columns are read through JSON, since a store of format 1 does not have them yet.
CREATE FUNCTION has_hung_up(member members) RETURNS boolean LANGUAGE sql AS $$
    SELECT EXISTS (
        SELECT FROM jsonb_to_record(to_jsonb(member)) AS its (backend int, short_lease interval)
        WHERE clock_timestamp() > member.renewed + short_lease
            AND backend IS NOT NULL AND NOT EXISTS (SELECT FROM pg_stat_get_activity(backend)))
$$;

-- A time far in the future counts for nothing: the server's clock was wrong when it was noted.
CREATE FUNCTION is_live(member members, since timestamptz) RETURNS boolean LANGUAGE sql AS $$
    SELECT clock_timestamp() BETWEEN member.renewed - member.lease AND member.renewed + member.lease
            AND NOT has_hung_up(member)
        OR clock_timestamp() BETWEEN since - member.lease AND since + member.lease
            AND member.renewed NOT BETWEEN since AND clock_timestamp()
$$;

CREATE FUNCTION is_owned(wanted bigint) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    since timestamptz := serving_since();
BEGIN
    RETURN EXISTS (
        SELECT FROM shards JOIN members AS m ON m.id = owner
        WHERE shard = wanted AND is_live(m, since));
END $$;

CREATE FUNCTION extend_lease(me text, seconds float8) RETURNS void LANGUAGE sql AS $$
    INSERT INTO members
    VALUES (me, '', clock_timestamp(), clock_timestamp(), make_interval(secs => seconds))
    ON CONFLICT (id) DO UPDATE SET renewed = clock_timestamp()
$$;

CREATE FUNCTION acquire(me text, seconds float8, wanted bigint, my_claim bigint)
RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    IF NOT is_owned(wanted) THEN
        -- Waits for the former owner's running commits. Its later ones will see the new epoch.
        PERFORM pg_advisory_xact_lock(fence_space(), fence(wanted));
        -- So that the former owner's renewal comes wholly before this, or wholly after.
        PERFORM FROM members WHERE id IN (me, (SELECT owner FROM shards WHERE shard = wanted))
        ORDER BY id FOR UPDATE;
        IF NOT is_owned(wanted) THEN
            UPDATE shards SET owner = me, claim = my_claim, epoch = epoch + 1 WHERE shard = wanted;
        END IF;
    END IF;
    PERFORM extend_lease(me, seconds);
    RETURN (SELECT epoch FROM shards WHERE shard = wanted AND owner = me AND claim = my_claim);
END $$;

CREATE FUNCTION renew(me text, seconds float8, short_seconds float8, new_label text, listening text)
RETURNS TABLE (owned bigint, owned_epoch bigint) LANGUAGE plpgsql AS $$
DECLARE
    since timestamptz := serving_since();
BEGIN
    -- A renewal that a crash loses is made up for by serving_since.
    SET LOCAL synchronous_commit = off;
    PERFORM sweep_pieces(4 * 1024 * 1024);
    PERFORM extend_lease(me, seconds);
    -- These seldom change, and a label can be long.
    UPDATE members SET label = new_label, backend = pg_backend_pid(),
        short_lease = make_interval(secs => short_seconds)
    WHERE id = me AND (label, backend) IS DISTINCT FROM (new_label, pg_backend_pid());

    DELETE FROM members WHERE id = ANY (ARRAY(
        SELECT id FROM members AS m
        WHERE NOT is_live(m, since) AND id <> me AND NOT EXISTS (SELECT FROM shards WHERE owner = id)
        FOR UPDATE SKIP LOCKED));

    -- Once a frozen listener's socket is full, its session holds back the queue of notifications
    -- and vacuum, and no timeout of the server's applies to it. It reconnects when it wakes.
    BEGIN
        PERFORM pg_terminate_backend(pid) FROM pg_stat_get_activity(NULL)
        WHERE query = listening AND wait_event = 'ClientWrite'
            AND datid = (SELECT oid FROM pg_database WHERE datname = current_database())
            AND state_change < clock_timestamp() - make_interval(secs => seconds);
    EXCEPTION WHEN insufficient_privilege THEN
    END;

    RETURN QUERY SELECT shard, epoch FROM shards WHERE owner = me ORDER BY shard;
END $$;

CREATE FUNCTION live_members()
RETURNS TABLE (member text, member_label text, age float8, silence float8, owned bigint,
    owned_epoch bigint) LANGUAGE plpgsql AS $$
DECLARE
    since timestamptz := serving_since();
BEGIN
    RETURN QUERY
    WITH live AS MATERIALIZED (SELECT * FROM members AS m WHERE is_live(m, since))
    SELECT id, label, date_part('epoch', clock_timestamp() - joined),
        date_part('epoch', clock_timestamp() - renewed), shard, epoch
    FROM live LEFT JOIN shards ON owner = id ORDER BY joined, id, shard;
END $$;

CREATE FUNCTION leave(me text, my_writers bytea[]) RETURNS void LANGUAGE sql AS $$
    DELETE FROM members WHERE id = me;
    UPDATE shards SET owner = NULL WHERE owner = me;
    DELETE FROM writers WHERE id = ANY (my_writers);
$$;
