-- {schema} stands for the namespace's schema. Whatever a user can choose is bytea, since text cannot hold NUL.
CREATE SCHEMA IF NOT EXISTS {schema};

CREATE TABLE {schema}.tasks (
    task_id bytea PRIMARY KEY,
    capability bytea NOT NULL,
    key bytea,
    status text NOT NULL,
    created_at float8 NOT NULL,
    expires_at float8,
    record bytea NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0.05);
CREATE INDEX ON {schema}.tasks (created_at);
CREATE INDEX ON {schema}.tasks (key) WHERE key IS NOT NULL;
CREATE INDEX ON {schema}.tasks (expires_at) WHERE expires_at IS NOT NULL;

-- All else that has a name. A slot is that name, or its digest if it is too long for an index.
CREATE TABLE {schema}.cells (
    scope bytea,
    slot bytea,
    long_name bytea,
    data bytea NOT NULL,
    expires_at float8,
    PRIMARY KEY (scope, slot)
) WITH (autovacuum_vacuum_scale_factor = 0.05, fillfactor = 90);
CREATE INDEX ON {schema}.cells (expires_at) WHERE expires_at IS NOT NULL;

-- Readers take the first of a line, and must step over its dead rows until those are vacuumed.
CREATE TABLE {schema}.lines (
    line bytea,
    member bytea,
    rank float8 NOT NULL,
    PRIMARY KEY (line, member)
) WITH (autovacuum_vacuum_scale_factor = 0.01);
CREATE INDEX ON {schema}.lines (line, rank);

CREATE TABLE {schema}.leases (owner bytea PRIMARY KEY, until float8 NOT NULL) WITH (fillfactor = 50);

-- Tasks that callers have put into their own transactions.
CREATE TABLE {schema}.outbox (
    number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    envelope bytea NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0.01);

CREATE FUNCTION {schema}.now() RETURNS float8 LANGUAGE sql
    AS $$ SELECT date_part('epoch', clock_timestamp()) $$;

-- Each read is ["task", id], ["lease", owner], ["cell", scope, slot] or ["line", line, count], in hex.
-- A stable function sees one snapshot. Its first row has the time, and each other the position of its read.
-- Plans are made while the tables are empty, and are kept. So they are told to use the indexes.
CREATE FUNCTION {schema}.fetch(reads jsonb, at float8)
    RETURNS TABLE (place int, value bytea, number float8)
    LANGUAGE plpgsql STABLE SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    asked jsonb;
    name bytea;
    i int := -1;
BEGIN
    RETURN QUERY VALUES (-1, NULL::bytea, at);
    FOR asked IN SELECT jsonb_array_elements(reads) LOOP
        i := i + 1;
        name := decode(asked->>1, 'hex');
        CASE asked->>0
        WHEN 'task' THEN
            RETURN QUERY SELECT i, record, xmin::text::float8 FROM {schema}.tasks
                WHERE task_id = name AND coalesce(expires_at, 'infinity') > at;
        WHEN 'cell' THEN
            RETURN QUERY SELECT i, data, xmin::text::float8 FROM {schema}.cells
                WHERE scope = name AND slot = decode(asked->>2, 'hex');
        WHEN 'lease' THEN
            RETURN QUERY SELECT i, owner, 1::float8 FROM {schema}.leases WHERE owner = name AND until > at;
        WHEN 'line' THEN
            RETURN QUERY SELECT i, member, rank FROM {schema}.lines
                WHERE line = name ORDER BY rank LIMIT (asked->>2)::int;
        END CASE;
    END LOOP;
END $$;

-- A row that does not exist cannot be locked, so two claims on a new key are kept apart by advisory locks.
-- They come in order, negative if they are shared. Each read ends with the version that was seen, or null.
CREATE FUNCTION {schema}.commit(space int, locks jsonb, reads jsonb, writes jsonb) RETURNS boolean LANGUAGE plpgsql
    SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET lock_timeout = '5s' AS $$
DECLARE
    at float8;
    stripe int;
    op jsonb;
    name bytea;
    version float8;
BEGIN
    FOR stripe IN SELECT jsonb_array_elements_text(locks)::int LOOP
        IF stripe < 0 THEN PERFORM pg_advisory_xact_lock_shared(space, -stripe);
        ELSE PERFORM pg_advisory_xact_lock(space, stripe);
        END IF;
    END LOOP;
    at := {schema}.now();
    FOR op IN SELECT jsonb_array_elements(reads) LOOP
        name := decode(op->>1, 'hex');
        CASE op->>0
        WHEN 'task' THEN
            SELECT xmin::text::float8 INTO version FROM {schema}.tasks
                WHERE task_id = name AND coalesce(expires_at, 'infinity') > at;
        WHEN 'cell' THEN
            SELECT xmin::text::float8 INTO version FROM {schema}.cells
                WHERE scope = name AND slot = decode(op->>2, 'hex');
        WHEN 'lease' THEN
            SELECT 1 INTO version FROM {schema}.leases WHERE owner = name AND until > at;
        END CASE;
        IF version IS DISTINCT FROM (op->>-1)::float8 THEN RETURN false; END IF;
    END LOOP;
    FOR op IN SELECT jsonb_array_elements(writes) LOOP
        name := decode(op->>1, 'hex');
        CASE op->>0
        WHEN 'task' THEN
            INSERT INTO {schema}.tasks VALUES (
                name, decode(op->>2, 'hex'), decode(op->>3, 'hex'), op->>4,
                (op->>5)::float8, (op->>6)::float8, decode(op->>7, 'hex')
            ) ON CONFLICT (task_id) DO UPDATE SET
                capability = excluded.capability, key = excluded.key, status = excluded.status,
                created_at = excluded.created_at, expires_at = excluded.expires_at, record = excluded.record;
        WHEN 'cell' THEN
            INSERT INTO {schema}.cells VALUES (
                name, decode(op->>2, 'hex'), decode(op->>3, 'hex'), decode(op->>4, 'hex'), (op->>5)::float8
            ) ON CONFLICT (scope, slot) DO UPDATE SET data = excluded.data, expires_at = excluded.expires_at;
        WHEN 'drop cell' THEN
            DELETE FROM {schema}.cells WHERE scope = name AND slot = decode(op->>2, 'hex');
        WHEN 'drop scope' THEN
            DELETE FROM {schema}.cells WHERE scope = name;
        WHEN 'rank' THEN
            INSERT INTO {schema}.lines VALUES (name, decode(op->>2, 'hex'), (op->>3)::float8)
                ON CONFLICT (line, member) DO UPDATE SET rank = excluded.rank;
        WHEN 'drop rank' THEN
            DELETE FROM {schema}.lines WHERE line = name AND member = decode(op->>2, 'hex');
        END CASE;
    END LOOP;
    RETURN true;
END $$;

-- It skips whatever is locked, so it neither waits for a task nor deadlocks with one. Gives how many it removed.
CREATE FUNCTION {schema}.prune(most int) RETURNS int
    LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    at float8 := {schema}.now();
    gone record;
    part text;
    removed int := 0;
    cells int;
BEGIN
    FOR gone IN DELETE FROM {schema}.tasks WHERE task_id = ANY (ARRAY(
        SELECT task_id FROM {schema}.tasks WHERE expires_at <= at LIMIT most FOR UPDATE SKIP LOCKED
    )) RETURNING task_id, capability, coalesce(key, task_id) AS key LOOP
        removed := removed + 1;
        FOREACH part IN ARRAY ARRAY['updates:', 'outputs:', 'waits:', 'ties:'] LOOP
            DELETE FROM {schema}.cells WHERE scope = part::bytea || gone.task_id;
        END LOOP;
        DELETE FROM {schema}.cells WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM {schema}.cells
            WHERE scope = 'claims:'::bytea || gone.capability AND data = gone.task_id
                AND slot = CASE WHEN length(gone.key) > 250 THEN '\xff'::bytea || sha256(gone.key) ELSE gone.key END
            FOR UPDATE SKIP LOCKED
        ));
    END LOOP;
    DELETE FROM {schema}.cells WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM {schema}.cells WHERE expires_at <= at LIMIT most FOR UPDATE SKIP LOCKED
    ));
    GET DIAGNOSTICS cells = ROW_COUNT;
    DELETE FROM {schema}.leases WHERE owner = ANY (ARRAY(
        SELECT owner FROM {schema}.leases WHERE until < at - 3600 FOR UPDATE SKIP LOCKED
    ));
    RETURN removed + cells;
END $$;
