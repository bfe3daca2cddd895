-- Format 2 reads every record of format 1, so converting only has to lock out the older release.
DO $$
DECLARE
    routine pg_proc;
BEGIN
    -- Of several who convert together, the others wait here and then find nothing to do.
    UPDATE aion_format SET version = 2 WHERE version = 1;
    IF NOT FOUND THEN
        RETURN;
    END IF;

    -- Before writers, which is the order in which a node that leaves takes its locks.
    ALTER TABLE members ADD backend int, ADD short_lease interval;

    -- Every commit begins by setting this column. Renaming it waits for the commits that are past
    -- that point, and fails those that have been called but have yet to get there.
    ALTER TABLE writers RENAME used TO last_used;

    -- The contract's LAST_OF_FORMAT_1.
    INSERT INTO entries SELECT 'Xc', stream FROM heads ORDER BY stream DESC LIMIT 1;

    -- The older release's routines stay, as refusals. It would put back any that were dropped.
    FOR routine IN
        SELECT * FROM pg_proc WHERE right(proname, 3) = '_r1'
            AND pronamespace = (SELECT oid FROM pg_namespace WHERE nspname = current_schema)
    LOOP
        EXECUTE format(
            'CREATE OR REPLACE %s %I(%s) %s LANGUAGE plpgsql AS %L',
            CASE routine.prokind WHEN 'p' THEN 'PROCEDURE' ELSE 'FUNCTION' END,
            routine.proname,
            pg_get_function_arguments(routine.oid),
            'RETURNS ' || pg_get_function_result(routine.oid),
            'BEGIN RAISE ''it has been converted to format 2; upgrade aion-actors''; END');
    END LOOP;
END $$;
