-- The functions of a PostgreSQL store. The server caches their plans, even behind a pooler.
--
-- A migration creates those that are missing and never replaces one, since an older release may be
-- calling it. So a released function is frozen: to change one, copy it under a higher version.
-- Conditions are spelled exactly as the indexes in schema.py have them. Times are in microseconds.

-- Draws `wanted` ids that no job and no run has. `path` is the search_path of the store.
CREATE FUNCTION aiodefer_new_ids_v1(wanted bigint, path text, is_for_outbox boolean)
RETURNS bigint[] LANGUAGE plpgsql SET search_path = '' SET enable_seqscan = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    damaged CONSTANT bigint := 1::bigint << 62;
    -- Two such callers conflict if each reads where the other inserts. There, the primary key
    -- refuses an id that is in use.
    is_serializable boolean := current_setting('transaction_isolation') = 'serializable';
    drawn bigint;
    highest bigint;
BEGIN
    PERFORM set_config('search_path', path, true);
    drawn := coalesce(pg_sequence_last_value('aiodefer_job_ids'), 0);
    IF has_table_privilege('aiodefer_runs', 'SELECT') THEN  -- A caller's role may lack it.
        highest := (SELECT max(job_id) FROM aiodefer_runs WHERE job_id > drawn AND job_id < damaged);
    END IF;
    IF is_for_outbox OR NOT is_serializable THEN
        highest := greatest(
            highest, (SELECT max(id) FROM aiodefer_jobs WHERE id > drawn AND id < damaged));
    END IF;
    IF NOT (is_for_outbox AND is_serializable) THEN
        highest := greatest(
            highest, (SELECT max(id) FROM aiodefer_outbox WHERE id > drawn AND id < damaged));
    END IF;
    -- Others may have drawn ids meanwhile. If not, it was set back, as for a logical replica.
    IF (CASE WHEN highest > coalesce(pg_sequence_last_value('aiodefer_job_ids'), 0)
        THEN nextval('aiodefer_job_ids') < highest END) THEN
        IF NOT has_sequence_privilege('aiodefer_job_ids', 'UPDATE') THEN
            RAISE object_not_in_prerequisite_state USING MESSAGE = format(
                'the sequence aiodefer_job_ids was set back, below the id %s that is in use, and '
                'this role may not move it on; have its owner run SELECT setval(%L, %1$s)',
                highest, pg_get_serial_sequence('aiodefer_jobs', 'id'));
        END IF;
        PERFORM setval('aiodefer_job_ids', greatest(highest, nextval('aiodefer_job_ids')));
        RAISE WARNING 'The sequence aiodefer_job_ids was set back, and has been moved on';
    END IF;
    RETURN ARRAY(SELECT nextval('aiodefer_job_ids') FROM generate_series(1, wanted));
END $$;

-- The ids of a key's first three and last two unfailed jobs. rowset.py says why these suffice.
CREATE FUNCTION aiodefer_ends_of_key_v1(wanted text) RETURNS bigint[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    few bigint[] := ARRAY(
        SELECT id FROM aiodefer_jobs
        WHERE left(key, 500) = left(wanted, 500) AND key = wanted AND state <> 'failed' LIMIT 6);
BEGIN
    IF cardinality(few) <= 5 THEN
        RETURN few;
    ELSIF octet_length(wanted) >= 500 THEN  -- The index cannot tell long keys apart.
        RETURN ARRAY(
            SELECT id FROM aiodefer_jobs
            WHERE left(key, 500) = left(wanted, 500) AND key = wanted AND state <> 'failed');
    END IF;
    -- A bound on one side only leaves the planner no index but the one with a key's jobs in order.
    RETURN ARRAY(
        SELECT id FROM aiodefer_jobs
        WHERE key IS NOT NULL AND state <> 'failed' AND left(key, 500) >= wanted
        ORDER BY left(key, 500), id LIMIT 3
    ) || ARRAY(
        SELECT id FROM aiodefer_jobs
        WHERE key IS NOT NULL AND state <> 'failed' AND left(key, 500) <= wanted
        ORDER BY left(key, 500) DESC, id DESC LIMIT 2);
END $$;

-- For a caller's transaction: the jobs at the ends of these keys, and their entries in the outbox.
-- The settings hold for this call alone. They keep a large store from starting the JIT, and a
-- serializable caller from reading other keys' entries.
CREATE FUNCTION aiodefer_look_up_v1(keys json, path text) RETURNS json
LANGUAGE plpgsql SET search_path = '' SET enable_seqscan = off SET enable_bitmapscan = off
SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    wanted text[] := ARRAY(SELECT DISTINCT json_array_elements_text(keys));
BEGIN
    PERFORM set_config('search_path', path, true);
    -- One statement, and so one instant, since entries turn into jobs.
    RETURN (SELECT json_build_array(
        ARRAY(SELECT to_json(job) FROM aiodefer_jobs AS job WHERE id = ANY(ARRAY(
            SELECT unnest(aiodefer_ends_of_key_v1(one)) FROM unnest(wanted) AS one))),
        ARRAY(SELECT json_build_array(id, key, request) FROM aiodefer_outbox
            WHERE left(key, 500) = ANY(ARRAY(SELECT left(one, 500) FROM unnest(wanted) AS one))
            AND key = ANY(wanted))));
END $$;

-- Those of the tasks in a JSON list that are not paused.
CREATE FUNCTION aiodefer_unpaused_v1(names json) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT json_array_elements_text(names)
        EXCEPT SELECT name FROM aiodefer_tasks WHERE paused_at IS NOT NULL);
END $$;

-- The priorities that any job has, and 0. The highest is first.
CREATE FUNCTION aiodefer_priorities_v1() RETURNS smallint[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF (SELECT 1 FROM aiodefer_jobs WHERE nullif(priority, 0) IS NOT NULL
        ORDER BY nullif(priority, 0) LIMIT 1) IS NULL THEN
        RETURN '{0}';
    END IF;
    RETURN ARRAY(SELECT level FROM generate_series(5, -5, -1) AS level WHERE level = 0 OR (
        SELECT 1 FROM aiodefer_jobs WHERE nullif(priority, 0) = level LIMIT 1) = 1);
END $$;

-- The first unleased jobs of a task and a priority that can be claimed by a time. A suspect is a
-- job on its last lease. The planner inlines this function, and no other.
CREATE FUNCTION aiodefer_waiting_v1(task text, level smallint, horizon bigint, suspects boolean, n bigint)
RETURNS TABLE (id bigint, visible_at bigint) LANGUAGE sql STABLE AS $$
    SELECT id, visible_at FROM aiodefer_jobs
    WHERE left(name, 500) COLLATE "C" = left(task, 500) AND name = task AND priority = level
    AND CASE WHEN state NOT IN ('running', 'cancelled') THEN visible_at END <= horizon
    AND (suspects OR lapses <> 2)
    ORDER BY CASE WHEN state NOT IN ('running', 'cancelled') THEN visible_at END, id LIMIT n
$$;

-- Locks up to `room` of the first waiting jobs of these tasks, passing over those that are locked.
CREATE FUNCTION aiodefer_lock_waiting_v1(names text[], horizon bigint, room bigint, suspects boolean)
RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    locked bigint[] := '{}';
    level smallint;
    tasks text[] := names;
    shares bigint[];
BEGIN
    FOREACH level IN ARRAY aiodefer_priorities_v1() LOOP
        shares := ARRAY[room - cardinality(locked)];
        EXIT WHEN shares[1] = 0;
        IF cardinality(names) > 1 THEN  -- First each task's share, so that no more are locked.
            SELECT array_agg(task), array_agg(share) INTO tasks, shares FROM (
                SELECT task, count(*) AS share FROM (
                    SELECT task FROM unnest(names) AS task,
                        aiodefer_waiting_v1(task, level, horizon, suspects, shares[1])
                    ORDER BY visible_at, id LIMIT shares[1]
                ) AS oldest GROUP BY task
            ) AS counted;
        END IF;
        locked := locked || ARRAY(
            SELECT id FROM unnest(tasks, shares) AS wanted (task, share), LATERAL (
                SELECT id FROM aiodefer_jobs
                WHERE left(name, 500) COLLATE "C" = left(task, 500) AND name = task
                AND priority = level AND (suspects OR lapses <> 2)
                AND CASE WHEN state NOT IN ('running', 'cancelled') THEN visible_at END <= horizon
                ORDER BY CASE WHEN state NOT IN ('running', 'cancelled') THEN visible_at END, id
                LIMIT share FOR UPDATE SKIP LOCKED
            ) AS due);
    END LOOP;
    RETURN locked;
END $$;

-- Locks the first leases of these tasks that lapse by a time, and those of any task's removed jobs.
CREATE FUNCTION aiodefer_lock_lapsed_v1(names text[], horizon bigint, room bigint, suspects boolean)
RETURNS bigint[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        SELECT id FROM aiodefer_jobs
        WHERE CASE WHEN state IN ('running', 'cancelled') THEN visible_at END <= horizon
        AND (name = ANY(names) OR state = 'cancelled')
        AND (suspects OR lapses <> 2 - (state = 'running')::integer)
        ORDER BY CASE WHEN state IN ('running', 'cancelled') THEN visible_at END
        LIMIT room FOR UPDATE SKIP LOCKED);
END $$;

-- When either of the last two functions would next find a job, unless that is after `horizon`.
CREATE FUNCTION aiodefer_next_visible_v1(names text[], horizon bigint, suspects boolean) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    levels smallint[] := aiodefer_priorities_v1();
BEGIN
    RETURN least(
        (SELECT min(visible_at) FROM unnest(names) AS task, unnest(levels) AS level,
            aiodefer_waiting_v1(task, level, horizon, suspects, 1)),
        (SELECT visible_at FROM aiodefer_jobs
            WHERE CASE WHEN state IN ('running', 'cancelled') THEN visible_at END <= horizon
            AND (name = ANY(names) OR state = 'cancelled')
            AND (suspects OR lapses <> 2 - (state = 'running')::integer)
            ORDER BY CASE WHEN state IN ('running', 'cancelled') THEN visible_at END LIMIT 1));
END $$;
