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
        highest := (
            SELECT max(job_id) FROM aiodefer_runs WHERE job_id > drawn AND job_id < damaged);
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
CREATE FUNCTION aiodefer_waiting_v1(
    task text, level smallint, horizon bigint, suspects boolean, n bigint)
RETURNS TABLE (id bigint, visible_at bigint) LANGUAGE sql STABLE AS $$
    SELECT id, visible_at FROM aiodefer_jobs
    WHERE left(name, 500) COLLATE "C" = left(task, 500) AND name = task AND priority = level
    AND CASE WHEN state NOT IN ('running', 'cancelled') THEN visible_at END <= horizon
    AND (suspects OR lapses <> 2)
    ORDER BY CASE WHEN state NOT IN ('running', 'cancelled') THEN visible_at END, id LIMIT n
$$;

-- The task of each of the first `n` jobs that `aiodefer_waiting_v1` finds, over all these tasks.
CREATE FUNCTION aiodefer_next_tasks_v1(
    names text[], level smallint, horizon bigint, suspects boolean, n bigint)
RETURNS text[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    tasks text[];
    are_all_wanted boolean;
BEGIN
    -- Most often they are the first jobs of the whole store, and no task need be asked for its own.
    SELECT array_agg(name), bool_and(name = ANY(names) AND priority = level
        AND state NOT IN ('running', 'cancelled') AND (suspects OR lapses <> 2))
    INTO tasks, are_all_wanted FROM (
        SELECT name, priority, state, lapses FROM aiodefer_jobs WHERE visible_at <= horizon
        ORDER BY visible_at, id LIMIT n
    ) AS oldest;
    IF are_all_wanted IS NOT false THEN
        RETURN tasks;
    END IF;
    RETURN ARRAY(
        SELECT task FROM unnest(names) AS task,
            aiodefer_waiting_v1(task, level, horizon, suspects, n)
        ORDER BY visible_at, id LIMIT n);
END $$;

-- Locks up to `room` of the first waiting jobs of these tasks, passing over those that are locked.
CREATE FUNCTION aiodefer_lock_waiting_v1(
    names text[], horizon bigint, room bigint, suspects boolean)
RETURNS bigint[] LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan AS $$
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
                SELECT task, count(*) AS share FROM unnest(
                    aiodefer_next_tasks_v1(names, level, horizon, suspects, shares[1])
                ) AS task GROUP BY task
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
RETURNS bigint[] LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan AS $$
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
CREATE FUNCTION aiodefer_next_visible_v1(names text[], horizon bigint, suspects boolean)
RETURNS bigint LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan AS $$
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

-- Tells the workers to look at the store at a time or after a delay, whichever is first. If a time
-- that has come is for a lone job of `task`, which is a JSON string, the message also picks one of
-- that task's workers. None is picked beside a worker of 0.2, which has no `max_concurrency` here.
-- It is a transaction of its own, so a `path` that is given lasts no longer than the call.
CREATE FUNCTION aiodefer_notify_v1(path text, given_time bigint, at bigint, delay bigint, task text)
RETURNS void LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET lock_timeout = '50ms' AS $$
DECLARE
    now bigint := coalesce(given_time, (extract(epoch FROM clock_timestamp()) * 1e6)::bigint);
    picked text;
BEGIN
    IF at <= now AND task IS NOT NULL THEN
        PERFORM set_config('search_path', path, true) WHERE path IS NOT NULL;
        BEGIN
            SELECT (array_agg(id ORDER BY random()))[1] INTO picked FROM aiodefer_workers
            WHERE expires_at > now AND strpos(tasks, task) > 0
            HAVING count(*) > 1 AND count(*) = count(max_concurrency);
        EXCEPTION WHEN lock_not_available THEN
            picked := NULL;  -- The caller's job is committed, and its answer must not wait.
        END;
    END IF;
    PERFORM pg_notify('aiodefer', concat_ws(' ', least(at, now + delay), picked));
END $$;

-- The rest serve plain.py. Each gives null, with nothing changed, where the general rules must act.

-- Whether this is the store that the caller last wrote to, and has nothing in its outbox.
CREATE FUNCTION aiodefer_is_usual_v1(identity text) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce(
        (SELECT version FROM aiodefer_schema ORDER BY 1 DESC LIMIT 1) = 1
        AND identity = concat_ws(' ', (SELECT id FROM aiodefer_store),
            to_regclass('aiodefer_jobs')::oid,
            (SELECT oid FROM pg_catalog.pg_database WHERE datname = current_database()))
        AND (SELECT id FROM aiodefer_outbox ORDER BY id LIMIT 1) IS NULL, false);
END $$;

-- Stores jobs that have no key, as `Enqueue` would. Gives the time, and their ids in order.
CREATE FUNCTION aiodefer_add_v1(identity text, given_time bigint, jobs json) RETURNS json
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    now bigint := coalesce(given_time, (extract(epoch FROM clock_timestamp()) * 1e6)::bigint);
    ids bigint[];
BEGIN
    IF NOT aiodefer_is_usual_v1(identity) THEN
        RETURN NULL;
    END IF;
    ids := aiodefer_new_ids_v1(json_array_length(jobs), current_setting('search_path'), false);
    INSERT INTO aiodefer_jobs (id, name, args, state, due_at, visible_at, token, attempts, lapses,
        may_retry, runs, is_behind, max_lateness, priority, tag, trace, limit_group)
    SELECT ids[ordinality], name, args, 'pending', coalesce(due_at, now + delay),
        coalesce(due_at, now + delay), 0, 0, 0, true, 0, false, max_lateness, priority, tag, trace,
        limit_group
    FROM ROWS FROM (json_to_recordset(jobs) AS (name text, args text, delay bigint, due_at bigint,
        max_lateness bigint, priority smallint, tag text, trace text, limit_group text))
    WITH ORDINALITY;
    RETURN json_build_array(now, ids);
END $$;

-- Saves the runs of steps of jobs that are no series, as `SaveRun` would, if all their claims hold.
-- A claim is its job's id, its token and its start, with spaces between. Gives the time.
CREATE FUNCTION aiodefer_save_runs_v1(
    identity text, given_time bigint, ids bigint[], claims text[], runs json)
RETURNS bigint LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    now bigint := coalesce(given_time, (extract(epoch FROM clock_timestamp()) * 1e6)::bigint);
    held text[];
    must_update boolean;
BEGIN
    SELECT array_agg(concat_ws(' ', id, token, started_at)), bool_or(lapses > 0 OR NOT has_steps)
    INTO held, must_update FROM (
        SELECT id, token, started_at, lapses, has_steps FROM aiodefer_jobs
        WHERE id = ANY(ids) AND state || '' IN ('running', 'cancelled') ORDER BY id FOR UPDATE
    ) AS locked;
    IF NOT (aiodefer_is_usual_v1(identity) AND coalesce(held @> claims, false)) THEN
        RETURN NULL;
    ELSIF must_update THEN
        UPDATE aiodefer_jobs
        SET has_steps = true, attempts = greatest(1, attempts - lapses), lapses = 0
        WHERE id = ANY(ids) AND (lapses > 0 OR NOT has_steps);
    END IF;
    INSERT INTO aiodefer_steps (job_id, digest, name, kind, state, number, token, started_at,
        ended_at, plan_size, value, error)
    SELECT job_id, digest, name, 'run', state, number, token, now - duration, now, 0, value, error
    FROM json_to_recordset(runs) AS (job_id bigint, digest text, name text, state text,
        number bigint, token bigint, duration bigint, value text, error text)
    ON CONFLICT DO NOTHING;
    RETURN now;
END $$;

-- Deletes the jobs that have succeeded under these tokens, and records their runs, as
-- `record_result` would. Gives their ids. `ids` is in order, so `width_bucket` finds an id's place.
CREATE FUNCTION aiodefer_end_v1(ids bigint[], tokens bigint[], ends bigint[], keeps_history boolean)
RETURNS bigint[] LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    gone bigint[];
BEGIN
    -- With no join, the primary key gives the rows in order of id, which is the order of all locks.
    WITH ended AS (
        DELETE FROM aiodefer_jobs WHERE id = ANY(ids) AND state IN ('running', 'cancelled')
        AND token = tokens[width_bucket(id, ids)] AND NOT (has_steps OR has_signals)
        AND (parent_id IS NULL OR state = 'running')
        RETURNING id, token, name, key, attempts, slot_at, due_at, started_at, worker, state,
            is_awaited
    ), recorded AS (
        INSERT INTO aiodefer_runs (ended_at, job_id, token, name, key, attempt, outcome, slot_at,
            started_at, worker, is_final, is_listed)
        SELECT ends[width_bucket(id, ids)], id, token, name, CASE WHEN keeps_history THEN key END,
            attempts, 'succeeded', coalesce(slot_at, due_at), started_at, worker, state = 'running',
            keeps_history
        FROM ended WHERE keeps_history OR (is_awaited AND state = 'running')
    ) SELECT coalesce(array_agg(id), '{}') INTO gone FROM ended;
    RETURN gone;
END $$;

-- Whether each parent of these children waits for them, and for more, as `tell_parents` counts.
CREATE FUNCTION aiodefer_parents_wait_on_v1(children json) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT bool_and(coalesce((
        SELECT waits_on = step AND substring(progress FROM '^\[(\d{1,9}), ')::integer + ending
            < substring(progress FROM '^\[\d+, (\d{1,9}), ')::integer
        FROM aiodefer_jobs WHERE id = parent), false))
    FROM (
        SELECT parent, step, count(*) AS ending
        FROM json_to_recordset(children) AS (parent bigint, step text) GROUP BY 1, 2
    ) AS families);
END $$;

-- Keeps the answers of those of these children that are `gone`, and counts them for their parents.
CREATE FUNCTION aiodefer_tell_parents_v1(children json, gone bigint[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    WITH told AS (
        INSERT INTO aiodefer_children (parent_id, child_id, outcome, value)
        SELECT parent, child, 'succeeded', answer
        FROM json_to_recordset(children) AS (parent bigint, child bigint, answer text)
        WHERE child = ANY(gone) ON CONFLICT (parent_id, child_id)
        DO UPDATE SET outcome = excluded.outcome, value = excluded.value RETURNING parent_id
    ) UPDATE aiodefer_jobs SET progress = regexp_replace(
        progress, '\d+', (substring(progress FROM '\d+')::integer + ended)::text)
    FROM (SELECT parent_id AS parent, count(*) AS ended FROM told GROUP BY 1) AS families
    WHERE id = parent AND id = ANY(ARRAY(SELECT DISTINCT parent_id FROM told));
END $$;

-- Claims these locked jobs, and gives a list for each member of their `NewJob`s.
-- Null if any is of a limited task, has large arguments, or fails `IS_NEW` in sql.py.
CREATE FUNCTION aiodefer_claim_v1(
    ids bigint[], limited text[], now bigint, lease bigint, claimer text)
RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    claims json;
    places tid[];  -- A locked row cannot move, so no index need find it a second time.
BEGIN
    SELECT CASE WHEN count(*) = cardinality(ids) THEN json_build_array(
        array_agg(due_at), array_agg(id), array_agg(name), array_agg(key), array_agg(args),
        array_agg(max_lateness), array_agg(first_call_at), array_agg(priority), array_agg(tag),
        array_agg(trace), array_agg(limit_group), array_agg(parent_id),
        array_agg(parent_step)
    ) END, array_agg(ctid) INTO claims, places FROM aiodefer_jobs
    WHERE id = ANY(ids) AND name <> ALL(limited) AND octet_length(args) BETWEEN 1 AND 4096
    AND state || '' = 'pending' AND token = 0 AND attempts = 0 AND lapses = 0 AND runs = 0
    AND may_retry AND NOT (is_behind OR is_paused OR must_interrupt)
    AND num_nonnulls(last_error, series, slot_at, snoozed_until, run_now_at, budget) = 0
    AND due_at = visible_at + 0 AND due_at >= -62135596800000000
    AND coalesce(max_lateness, 0) BETWEEN 0 AND 253402300799999999
    AND coalesce(first_call_at, 0) BETWEEN 0 AND 253402300799999999;
    IF claims IS NOT NULL THEN
        UPDATE aiodefer_jobs SET state = 'running', token = 1, attempts = 1,
            visible_at = now + lease, started_at = now, worker = claimer
        WHERE ctid = ANY(places);
    END IF;
    RETURN claims;
END $$;

-- A worker's ordinary turn: it ends successes, renews leases, and claims new jobs.
CREATE FUNCTION aiodefer_turn_v1(
    identity text, given_time bigint, settings jsonb, tasks json, stripes integer[],
    ended bigint[], ended_tokens bigint[], ends bigint[], parents bigint[], children json,
    renewals bigint[], renewal_tokens bigint[], watched bigint[]
) RETURNS json LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    room bigint := settings->>'room';
    lease bigint := settings->>'lease';
    horizon bigint;
    names text[];
    now bigint;
    gone bigint[] := '{}';
    renewed bigint[] := '{}';
    due bigint[];
    claims json := '[]';
    needs_rules boolean := false;
    next_waitlist bigint;
    next_visible bigint;
BEGIN
    IF NOT aiodefer_is_usual_v1(identity) THEN
        RETURN NULL;
    END IF;
    IF cardinality(stripes) > 0 THEN
        PERFORM pg_advisory_xact_lock(1634299748, stripe) FROM unnest(stripes) AS stripe;
        -- If a key has another job, the rules must choose its next.
        PERFORM FROM aiodefer_jobs AS job, LATERAL (
            SELECT FROM aiodefer_jobs WHERE left(key, 500) = left(job.key, 500) AND key = job.key
            AND state <> 'failed' AND id + 0 <> job.id LIMIT 1
        ) AS other WHERE job.id = ANY(ended) LIMIT 1;
        IF FOUND THEN
            RETURN NULL;
        END IF;
    END IF;
    -- All the rows at once, to keep the order of locks. Ends alone can take theirs as they go.
    IF cardinality(renewals) > 0 OR parents[cardinality(parents)] > ended[1] THEN
        PERFORM FROM aiodefer_jobs WHERE id = ANY(parents || ended || renewals)
        ORDER BY id FOR UPDATE;
    ELSIF children IS NOT NULL THEN
        PERFORM FROM aiodefer_jobs WHERE id = ANY(parents) ORDER BY id FOR UPDATE;
    END IF;
    IF children IS NOT NULL AND NOT aiodefer_parents_wait_on_v1(children) THEN
        RETURN NULL;
    END IF;
    IF cardinality(ended) > 0 THEN
        gone := aiodefer_end_v1(ended, ended_tokens, ends, (settings->>'keeps_history')::boolean);
    END IF;
    IF children IS NOT NULL THEN
        PERFORM aiodefer_tell_parents_v1(children, gone);
    END IF;
    now := coalesce(given_time, (extract(epoch FROM clock_timestamp()) * 1e6)::bigint);
    IF cardinality(renewals) > 0 THEN
        WITH kept AS (
            UPDATE aiodefer_jobs SET visible_at = now + lease
            WHERE id = ANY(renewals) AND state IN ('running', 'cancelled')
            AND token = renewal_tokens[array_position(renewals, id)] RETURNING id
        ) SELECT coalesce(array_agg(id), '{}') INTO renewed FROM kept;
    END IF;
    IF cardinality(watched) > 0 THEN
        watched := ARRAY(SELECT id FROM aiodefer_jobs WHERE id = ANY(watched) AND must_interrupt);
    END IF;

    IF room > 0 THEN
        names := aiodefer_unpaused_v1(tasks);
        next_waitlist := (SELECT min(visible_at) FROM unnest(names) AS name, LATERAL (
            SELECT visible_at FROM aiodefer_waitlists
            WHERE task = encode(sha256(convert_to(name, 'UTF8')), 'hex') ORDER BY visible_at LIMIT 1
        ) AS first WHERE (SELECT task FROM aiodefer_waitlists ORDER BY task LIMIT 1) IS NOT NULL);
        needs_rules := coalesce(next_waitlist <= now, false)
            OR cardinality(aiodefer_lock_lapsed_v1(names, now, 1, suspects => true)) > 0;
        IF NOT needs_rules THEN
            due := aiodefer_lock_waiting_v1(names, now, room, suspects => true);
        END IF;
        IF cardinality(due) > 0 THEN
            claims := aiodefer_claim_v1(
                due, ARRAY(SELECT jsonb_array_elements_text(settings->'limited')),
                now, lease, settings->>'worker');
            needs_rules := claims IS NULL;
        END IF;
        IF NOT needs_rules AND cardinality(due) < room THEN
            horizon := now + (settings->>'look_ahead')::bigint;
            next_visible := least(
                CASE WHEN next_waitlist <= horizon THEN next_waitlist END,
                aiodefer_next_visible_v1(names, horizon, suspects => true));
        END IF;
    END IF;
    RETURN json_build_array(
        now, gone, renewed, watched, coalesce(claims, '[]'), needs_rules, next_visible);
END $$;
