--
-- PostgreSQL database dump
--

\restrict recorded


SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET transaction_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;

--
-- Name: reach; Type: SCHEMA; Schema: -; Owner: -
--

CREATE SCHEMA reach;


--
-- Name: commit(integer, jsonb, jsonb, jsonb); Type: FUNCTION; Schema: reach; Owner: -
--

CREATE FUNCTION reach.commit(space integer, locks jsonb, reads jsonb, writes jsonb) RETURNS boolean
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET lock_timeout TO '5s'
    AS $$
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
    at := "reach".now();
    FOR op IN SELECT jsonb_array_elements(reads) LOOP
        name := decode(op->>1, 'hex');
        CASE op->>0
        WHEN 'task' THEN
            SELECT xmin::text::float8 INTO version FROM "reach".tasks
                WHERE task_id = name AND coalesce(expires_at, 'infinity') > at;
        WHEN 'cell' THEN
            SELECT xmin::text::float8 INTO version FROM "reach".cells
                WHERE scope = name AND slot = decode(op->>2, 'hex');
        WHEN 'lease' THEN
            SELECT 1 INTO version FROM "reach".leases WHERE owner = name AND until > at;
        END CASE;
        IF version IS DISTINCT FROM (op->>-1)::float8 THEN RETURN false; END IF;
    END LOOP;
    FOR op IN SELECT jsonb_array_elements(writes) LOOP
        name := decode(op->>1, 'hex');
        CASE op->>0
        WHEN 'task' THEN
            INSERT INTO "reach".tasks VALUES (
                name, decode(op->>2, 'hex'), decode(op->>3, 'hex'), op->>4,
                (op->>5)::float8, (op->>6)::float8, decode(op->>7, 'hex')
            ) ON CONFLICT (task_id) DO UPDATE SET
                capability = excluded.capability, key = excluded.key, status = excluded.status,
                created_at = excluded.created_at, expires_at = excluded.expires_at, record = excluded.record;
        WHEN 'cell' THEN
            INSERT INTO "reach".cells VALUES (
                name, decode(op->>2, 'hex'), decode(op->>3, 'hex'), decode(op->>4, 'hex'), (op->>5)::float8
            ) ON CONFLICT (scope, slot) DO UPDATE SET data = excluded.data, expires_at = excluded.expires_at;
        WHEN 'drop cell' THEN
            DELETE FROM "reach".cells WHERE scope = name AND slot = decode(op->>2, 'hex');
        WHEN 'drop scope' THEN
            DELETE FROM "reach".cells WHERE scope = name;
        WHEN 'rank' THEN
            INSERT INTO "reach".lines VALUES (name, decode(op->>2, 'hex'), (op->>3)::float8)
                ON CONFLICT (line, member) DO UPDATE SET rank = excluded.rank;
        WHEN 'drop rank' THEN
            DELETE FROM "reach".lines WHERE line = name AND member = decode(op->>2, 'hex');
        END CASE;
    END LOOP;
    RETURN true;
END $$;


--
-- Name: fetch(jsonb, double precision); Type: FUNCTION; Schema: reach; Owner: -
--

CREATE FUNCTION reach."fetch"(reads jsonb, at double precision) RETURNS TABLE(place integer, value bytea, number double precision)
    LANGUAGE plpgsql STABLE
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    AS $$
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
            RETURN QUERY SELECT i, record, xmin::text::float8 FROM "reach".tasks
                WHERE task_id = name AND coalesce(expires_at, 'infinity') > at;
        WHEN 'cell' THEN
            RETURN QUERY SELECT i, data, xmin::text::float8 FROM "reach".cells
                WHERE scope = name AND slot = decode(asked->>2, 'hex');
        WHEN 'lease' THEN
            RETURN QUERY SELECT i, owner, 1::float8 FROM "reach".leases WHERE owner = name AND until > at;
        WHEN 'line' THEN
            RETURN QUERY SELECT i, member, rank FROM "reach".lines
                WHERE line = name ORDER BY rank LIMIT (asked->>2)::int;
        END CASE;
    END LOOP;
END $$;


--
-- Name: now(); Type: FUNCTION; Schema: reach; Owner: -
--

CREATE FUNCTION reach.now() RETURNS double precision
    LANGUAGE sql
    AS $$ SELECT date_part('epoch', clock_timestamp()) $$;


--
-- Name: prune(integer); Type: FUNCTION; Schema: reach; Owner: -
--

CREATE FUNCTION reach.prune(most integer) RETURNS integer
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    AS $$
DECLARE
    at float8 := "reach".now();
    gone record;
    part text;
    removed int := 0;
    cells int;
BEGIN
    FOR gone IN DELETE FROM "reach".tasks WHERE task_id = ANY (ARRAY(
        SELECT task_id FROM "reach".tasks WHERE expires_at <= at LIMIT most FOR UPDATE SKIP LOCKED
    )) RETURNING task_id, capability, coalesce(key, task_id) AS key LOOP
        removed := removed + 1;
        FOREACH part IN ARRAY ARRAY['updates:', 'outputs:', 'waits:', 'ties:'] LOOP
            DELETE FROM "reach".cells WHERE scope = part::bytea || gone.task_id;
        END LOOP;
        DELETE FROM "reach".cells WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM "reach".cells
            WHERE scope = 'claims:'::bytea || gone.capability AND data = gone.task_id
                AND slot = CASE WHEN length(gone.key) > 250 THEN '\xff'::bytea || sha256(gone.key) ELSE gone.key END
            FOR UPDATE SKIP LOCKED
        ));
    END LOOP;
    DELETE FROM "reach".cells WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM "reach".cells WHERE expires_at <= at LIMIT most FOR UPDATE SKIP LOCKED
    ));
    GET DIAGNOSTICS cells = ROW_COUNT;
    DELETE FROM "reach".leases WHERE owner = ANY (ARRAY(
        SELECT owner FROM "reach".leases WHERE until < at - 3600 FOR UPDATE SKIP LOCKED
    ));
    RETURN removed + cells;
END $$;


SET default_tablespace = '';

SET default_table_access_method = heap;

--
-- Name: cells; Type: TABLE; Schema: reach; Owner: -
--

CREATE TABLE reach.cells (
    scope bytea NOT NULL,
    slot bytea NOT NULL,
    long_name bytea,
    data bytea NOT NULL,
    expires_at double precision
)
WITH (autovacuum_vacuum_scale_factor='0.05', fillfactor='90');


--
-- Name: leases; Type: TABLE; Schema: reach; Owner: -
--

CREATE TABLE reach.leases (
    owner bytea NOT NULL,
    until double precision NOT NULL
)
WITH (fillfactor='50');


--
-- Name: lines; Type: TABLE; Schema: reach; Owner: -
--

CREATE TABLE reach.lines (
    line bytea NOT NULL,
    member bytea NOT NULL,
    rank double precision NOT NULL
)
WITH (autovacuum_vacuum_scale_factor='0.01');


--
-- Name: outbox; Type: TABLE; Schema: reach; Owner: -
--

CREATE TABLE reach.outbox (
    number bigint NOT NULL,
    envelope bytea NOT NULL
)
WITH (autovacuum_vacuum_scale_factor='0.01');


--
-- Name: outbox_number_seq; Type: SEQUENCE; Schema: reach; Owner: -
--

ALTER TABLE reach.outbox ALTER COLUMN number ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME reach.outbox_number_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);


--
-- Name: tasks; Type: TABLE; Schema: reach; Owner: -
--

CREATE TABLE reach.tasks (
    task_id bytea NOT NULL,
    capability bytea NOT NULL,
    key bytea,
    status text NOT NULL,
    created_at double precision NOT NULL,
    expires_at double precision,
    record bytea NOT NULL
)
WITH (autovacuum_vacuum_scale_factor='0.05');


--
-- Data for Name: cells; Type: TABLE DATA; Schema: reach; Owner: -
--

COPY reach.cells (scope, slot, long_name, data, expires_at) FROM stdin;
entries:meta	schema	\N	2	\N
entries:meta	id	\N	"15023b8b7f66"	\N
entries:names	reach.callback	\N	"reach.callback"	\N
entries:capabilities	reach.callback	\N	{"version": 1, "type": "description", "name": "reach.callback", "digest": "9c33b9c5344066b214758689e8b19d66", "description": "Posts a task's reply to its `callback_url`.", "input_schema": {"additionalProperties": false, "properties": {"url": {"title": "Url", "type": "string"}, "reply": {"additionalProperties": true, "title": "Reply", "type": "object"}}, "required": ["url", "reply"], "title": "Params", "type": "object"}, "output_schema": {"additionalProperties": {"type": "integer"}, "type": "object"}, "examples": [], "text_param": null, "graph": null}	\N
entries:lanes	reach.callback@gateway@0	\N	"read 24db0ea0"	\N
claims:shop.quote	quote-2	\N	failed	\N
entries:names	stock.count	\N	"stock.count"	\N
entries:capabilities	stock.count	\N	{"version": 1, "type": "description", "name": "stock.count", "digest": "60b3b099f38923b11b69a520db18aca5", "description": "", "input_schema": {"additionalProperties": true, "properties": {}, "title": "Params", "type": "object"}, "output_schema": {}, "examples": [], "text_param": null, "graph": null}	\N
entries:lanes	stock.count@stock@0	\N	"read 56303fd2"	\N
entries:http_agents	4e477d53985e894ebf8c8a551ae927c9.heard	\N	1798693363.789821	\N
entries:http_agents	4e477d53985e894ebf8c8a551ae927c9	\N	{"name": "stock", "route_key": "stock.count", "endpoint": "http://127.0.0.1:29360/count"}	\N
turns	check	\N	0	60
entries:names	shop.quote	\N	"shop.quote"	\N
entries:names	shop.price	\N	"shop.quote"	\N
entries:names	shop.charge	\N	"shop.charge"	\N
entries:names	shop.ship	\N	"shop.ship"	\N
entries:names	shop.report	\N	"shop.report"	\N
entries:names	shop.order	\N	"shop.order"	\N
entries:capabilities	shop.quote	\N	{"version": 1, "type": "description", "name": "shop.quote", "digest": "399141fe2c69a5845d69364019795d21", "description": "Give an item's price.", "input_schema": {"additionalProperties": false, "properties": {"item": {"title": "Item", "type": "string"}}, "required": ["item"], "title": "Params", "type": "object"}, "output_schema": {"additionalProperties": true, "type": "object"}, "examples": ["what does tea cost"], "text_param": "item", "graph": null}	\N
entries:capabilities	shop.charge	\N	{"version": 1, "type": "description", "name": "shop.charge", "digest": "f286ec2e76eceb07ffc254b83d7cf773", "description": "", "input_schema": {"additionalProperties": false, "properties": {"item": {"title": "Item", "type": "string"}}, "required": ["item"], "title": "Params", "type": "object"}, "output_schema": {"additionalProperties": true, "type": "object"}, "examples": [], "text_param": "item", "graph": null}	\N
entries:capabilities	shop.ship	\N	{"version": 1, "type": "description", "name": "shop.ship", "digest": "88e2ed9858e445e091558d30c09fdb53", "description": "", "input_schema": {"additionalProperties": false, "properties": {"item": {"title": "Item", "type": "string"}}, "required": ["item"], "title": "Params", "type": "object"}, "output_schema": {"additionalProperties": true, "type": "object"}, "examples": [], "text_param": "item", "graph": null}	\N
entries:capabilities	shop.report	\N	{"version": 1, "type": "description", "name": "shop.report", "digest": "da0d1ff3bb7ba2a478865731e008960b", "description": "", "input_schema": {"additionalProperties": false, "properties": {}, "title": "Params", "type": "object"}, "output_schema": {"items": {}, "type": "array"}, "examples": [], "text_param": null, "graph": null}	\N
entries:capabilities	shop.order	\N	{"version": 1, "type": "description", "name": "shop.order", "digest": "45e110a1b5ebedaf79a3f495053402c1", "description": "", "input_schema": {"additionalProperties": false, "properties": {"item": {"title": "Item", "type": "string"}}, "required": ["item"], "title": "Params", "type": "object"}, "output_schema": {"additionalProperties": true, "type": "object"}, "examples": [], "text_param": "item", "graph": null}	\N
claims:shop.charge	charge-1	\N	unknown	\N
entries:delaying	shop.quote	\N	true	\N
claims:shop.charge	charge-2	\N	charging	\N
turns	rate:shop.quote	\N	1798693365.0197449	1798693425.068745
entries:lanes	shop.quote@shop@1.0.0	\N	"read 0d5b93c2"	\N
entries:lanes	shop.charge@shop@1.0.0	\N	"read 7c27e92c"	\N
entries:lanes	shop.ship@shop@1.0.0	\N	"read 76db01d8"	\N
entries:lanes	shop.report@shop@1.0.0	\N	"read 843af072"	\N
entries:lanes	shop.order@shop@1.0.0	\N	"read e80139a3"	\N
entries:names	shop.cost	\N	"shop.quote"	\N
entries:weights	other@2	\N	25	\N
entries:paused	shop.ship	\N	true	\N
claims:shop.quote	quote-1	\N	succeeded	\N
updates:streamed	0000000000000000001	\N	{"seq":1,"attempt":1,"kind":"progress","data":{"fraction":0.5,"message":"half"}}	\N
updates:streamed	0000000000000000002	\N	{"seq":2,"attempt":1,"kind":"chunk","data":"one"}	\N
updates:streamed	0000000000000000003	\N	{"seq":3,"attempt":1,"kind":"chunk","data":{"two":2}}	\N
claims:shop.quote	34caadce23db36c810d9bfb2fbb44242	\N	01a2ca7aa5015b3f7c99e00c732638a4	\N
claims:shop.charge	9c3206452b94201370b45be797a33c8e	\N	01a2ca7aa5540b247b8ef79ff081d189	\N
\.


--
-- Data for Name: leases; Type: TABLE DATA; Schema: reach; Owner: -
--

COPY reach.leases (owner, until) FROM stdin;
host-15396-495e70	1798693364.005897
host-15396-85570e	1798693364.01485
host-15396-83d6dc	1798693368.076122
\.


--
-- Data for Name: lines; Type: TABLE DATA; Schema: reach; Owner: -
--

COPY reach.lines (line, member, rank) FROM stdin;
reminders	01a2ca7aa5015b3f7c99e00c732638a4	4952293365.073833
reminders	01a2ca7aa5540b247b8ef79ff081d189	4952293365.0805855
\.


--
-- Data for Name: outbox; Type: TABLE DATA; Schema: reach; Owner: -
--

COPY reach.outbox (number, envelope) FROM stdin;
\.


--
-- Data for Name: tasks; Type: TABLE DATA; Schema: reach; Owner: -
--

COPY reach.tasks (task_id, capability, key, status, created_at, expires_at, record) FROM stdin;
01a2ca7aa1cb199694b54173355bb80b	shop.report	\N	succeeded	1798693364.171348	4952293364.178797	{"task_id":"01a2ca7aa1cb199694b54173355bb80b","capability":"shop.report","trace_id":"a039a19a6379a9e9a9587295dda2319a","updates":false,"status":"succeeded","created_at":1798693364.171348,"updated_at":1798693364.178797,"deadline":1798693664.171348,"expires_at":4952293364.178797,"attempt":1,"retries":0,"crashes":0,"token":"host-15396-83d6dc.43","agent":"shop@1.0.0","instance":"shop-host-15396-83d6dc","repeatable":true,"handed_back":false,"doubt":false,"cancelled":false,"reply":{"version":1,"type":"reply","task_id":"01a2ca7aa1cb199694b54173355bb80b","trace_id":"a039a19a6379a9e9a9587295dda2319a","capability":"shop.report","status":"succeeded","result":["one",{"two":2}],"runtime_ms":0.582,"attempts":1,"agent":"shop@1.0.0","instance":"shop-host-15396-83d6dc","replayed":false,"chunks":2,"streamed":true},"dead":false,"awaits_message":false}
01a2ca7aa1cbdf764d7542036c0d6822	shop.report	\N	succeeded	1798693364.171903	4952293364.178797	{"task_id":"01a2ca7aa1cbdf764d7542036c0d6822","capability":"shop.report","trace_id":"5669507f1bd92d9fea274683d604f946","updates":false,"status":"succeeded","created_at":1798693364.171903,"updated_at":1798693364.178797,"deadline":1798693664.171903,"expires_at":4952293364.178797,"attempt":1,"retries":0,"crashes":0,"token":"host-15396-83d6dc.44","agent":"shop@1.0.0","instance":"shop-host-15396-83d6dc","repeatable":true,"handed_back":false,"doubt":false,"cancelled":false,"reply":{"version":1,"type":"reply","task_id":"01a2ca7aa1cbdf764d7542036c0d6822","trace_id":"5669507f1bd92d9fea274683d604f946","capability":"shop.report","status":"succeeded","result":["one",{"two":2}],"runtime_ms":0.633,"attempts":1,"agent":"shop@1.0.0","instance":"shop-host-15396-83d6dc","replayed":false,"chunks":2,"streamed":true},"dead":false,"awaits_message":false}
succeeded	shop.quote	quote-1	succeeded	1798693364.221102	4952293364.319323	{"task_id":"succeeded","capability":"shop.quote","trace_id":"bddd65e4bb834e5dc8c75a43b51eb630","idempotency_key":"quote-1","submitted":"5ea23a7c0ba1c8ca3341324c4557d0ba","updates":false,"status":"succeeded","created_at":1798693364.221102,"updated_at":1798693364.319323,"expires_at":4952293364.319323,"attempt":1,"retries":0,"crashes":0,"token":"host-15396-83d6dc.45","agent":"shop@1.0.0","instance":"shop-host-15396-83d6dc","params_digest":"5ea23a7c0ba1c8ca3341324c4557d0ba","repeatable":true,"handed_back":false,"doubt":false,"cancelled":false,"reply":{"version":1,"type":"reply","task_id":"succeeded","trace_id":"bddd65e4bb834e5dc8c75a43b51eb630","capability":"shop.quote","status":"succeeded","result":{"item":"tea","price":2.5,"tags":["\\350\\214\\266",null]},"runtime_ms":0.171,"attempts":1,"agent":"shop@1.0.0","instance":"shop-host-15396-83d6dc","replayed":false,"chunks":0,"streamed":false},"dead":false,"awaits_message":false}
replayed	shop.quote	quote-1	succeeded	1798693364.32726	4952293364.426197	{"task_id":"replayed","capability":"shop.quote","trace_id":"f70c5bcfa3c9384b7498192889605c14","idempotency_key":"quote-1","submitted":"5ea23a7c0ba1c8ca3341324c4557d0ba","updates":false,"status":"succeeded","created_at":1798693364.32726,"updated_at":1798693364.426197,"expires_at":4952293364.426197,"attempt":1,"retries":0,"crashes":0,"repeatable":true,"handed_back":false,"doubt":false,"cancelled":false,"reply":{"version":1,"type":"reply","task_id":"replayed","trace_id":"f70c5bcfa3c9384b7498192889605c14","capability":"shop.quote","status":"succeeded","result":{"item":"tea","price":2.5,"tags":["\\350\\214\\266",null]},"runtime_ms":0.171,"attempts":1,"agent":"shop@1.0.0","instance":"shop-host-15396-83d6dc","replayed":true,"chunks":0,"streamed":false},"dead":false,"awaits_message":false}
keyless	shop.quote	\N	succeeded	1798693364.45036	4952293364.535109	{"task_id":"keyless","capability":"shop.quote","trace_id":"69869fe0f95c9a49cd6fa34bd97b66f5","submitted":"98d4ef1bf0060ca1a5e0a84c17766773","callback_url":"https://example.com/hook","updates":false,"status":"succeeded","created_at":1798693364.45036,"updated_at":1798693364.535108,"expires_at":4952293364.535109,"attempt":1,"retries":0,"crashes":0,"token":"host-15396-83d6dc.47","agent":"shop@1.0.0","instance":"shop-host-15396-83d6dc","repeatable":true,"handed_back":false,"doubt":false,"cancelled":false,"reply":{"version":1,"type":"reply","task_id":"keyless","trace_id":"69869fe0f95c9a49cd6fa34bd97b66f5","capability":"shop.quote","status":"succeeded","result":{"item":"cup","price":2.5,"tags":["\\350\\214\\266",null]},"runtime_ms":0.154,"attempts":1,"agent":"shop@1.0.0","instance":"shop-host-15396-83d6dc","replayed":false,"chunks":0,"streamed":false},"dead":false,"awaits_message":false}
957935e57b49e4554db84a1f17ac506a	reach.callback	\N	queued	1798693364.536158	4952293364.536522	{"task_id":"957935e57b49e4554db84a1f17ac506a","capability":"reach.callback","trace_id":"69869fe0f95c9a49cd6fa34bd97b66f5","parent_id":"keyless","updates":false,"status":"queued","created_at":1798693364.536158,"updated_at":1798693364.536522,"expires_at":4952293364.536522,"attempt":1,"retries":0,"crashes":0,"repeatable":true,"handed_back":false,"doubt":false,"cancelled":false,"dead":false,"awaits_message":false}
streamed	shop.report	\N	succeeded	1798693364.552128	4952293364.562548	{"task_id":"streamed","capability":"shop.report","trace_id":"4deb97a77bf0ac6f8a1b4c876044af21","submitted":"e10808d43975dc400731053386849f86","updates":true,"status":"succeeded","created_at":1798693364.552128,"updated_at":1798693364.562548,"expires_at":4952293364.562548,"attempt":1,"retries":0,"crashes":0,"token":"host-15396-83d6dc.48","agent":"shop@1.0.0","instance":"shop-host-15396-83d6dc","repeatable":true,"handed_back":false,"doubt":false,"cancelled":false,"reply":{"version":1,"type":"reply","task_id":"streamed","trace_id":"4deb97a77bf0ac6f8a1b4c876044af21","capability":"shop.report","status":"succeeded","result":["one",{"two":2}],"runtime_ms":1.379,"attempts":1,"agent":"shop@1.0.0","instance":"shop-host-15396-83d6dc","replayed":false,"chunks":2,"streamed":true},"dead":false,"awaits_message":false}
rejected	shop.quote	\N	rejected	1798693364.567081	4952293364.643466	{"task_id":"rejected","capability":"shop.quote","trace_id":"a3f63a90bfc17cd59eeb87fcd908c7c3","submitted":"e10808d43975dc400731053386849f86","updates":false,"status":"rejected","created_at":1798693364.567081,"updated_at":1798693364.643466,"expires_at":4952293364.643466,"attempt":1,"retries":0,"crashes":0,"repeatable":true,"handed_back":false,"doubt":false,"cancelled":false,"reply":{"version":1,"type":"reply","task_id":"rejected","trace_id":"a3f63a90bfc17cd59eeb87fcd908c7c3","capability":"shop.quote","status":"rejected","error":{"code":"invalid_params","message":"Wrong params: item: Field required."},"runtime_ms":0.0,"attempts":0,"replayed":false,"chunks":0,"streamed":false},"dead":true,"awaits_message":false}
failed	shop.quote	quote-2	failed	1798693364.64719	4952293364.753625	{"task_id":"failed","capability":"shop.quote","trace_id":"1126d813955dd73c108723ab0f8b2cdd","idempotency_key":"quote-2","submitted":"cb951b0f48fdc6442b40fcb4dfcbbcf1","updates":false,"status":"failed","created_at":1798693364.64719,"updated_at":1798693364.753625,"expires_at":4952293364.753625,"attempt":1,"retries":0,"crashes":0,"token":"host-15396-83d6dc.50","agent":"shop@1.0.0","instance":"shop-host-15396-83d6dc","params_digest":"cb951b0f48fdc6442b40fcb4dfcbbcf1","repeatable":true,"handed_back":false,"doubt":false,"cancelled":false,"reply":{"version":1,"type":"reply","task_id":"failed","trace_id":"1126d813955dd73c108723ab0f8b2cdd","capability":"shop.quote","status":"failed","error":{"code":"SOLD_OUT","message":"None is left.","details":{"item":"gone"}},"runtime_ms":0.133,"attempts":1,"agent":"shop@1.0.0","instance":"shop-host-15396-83d6dc","replayed":false,"chunks":0,"streamed":false},"dead":false,"awaits_message":false}
buggy	shop.quote	\N	failed	1798693364.769094	4952293364.862302	{"task_id":"buggy","capability":"shop.quote","trace_id":"b66a898ff26246ac43e3ebe25a21c015","submitted":"02ddb569f57be958689c489975d310b0","updates":false,"status":"failed","created_at":1798693364.769094,"updated_at":1798693364.862302,"expires_at":4952293364.862302,"attempt":1,"retries":0,"crashes":0,"token":"host-15396-83d6dc.51","agent":"shop@1.0.0","instance":"shop-host-15396-83d6dc","repeatable":true,"handed_back":false,"doubt":false,"cancelled":false,"reply":{"version":1,"type":"reply","task_id":"buggy","trace_id":"b66a898ff26246ac43e3ebe25a21c015","capability":"shop.quote","status":"failed","error":{"code":"handler_error","message":"ValueError: A bug."},"runtime_ms":0.168,"attempts":1,"agent":"shop@1.0.0","instance":"shop-host-15396-83d6dc","replayed":false,"chunks":0,"streamed":false},"dead":true,"awaits_message":false}
unknown	shop.charge	charge-1	failed	1798693364.870567	\N	{"task_id":"unknown","capability":"shop.charge","trace_id":"24198abf492a50cbdb3ab8b334308590","idempotency_key":"charge-1","submitted":"0177b3d93aa31e026b77375b2f5ed0a5","updates":false,"status":"failed","created_at":1798693364.870567,"updated_at":1798693364.877214,"attempt":1,"retries":0,"crashes":0,"token":"host-15396-83d6dc.52","agent":"shop@1.0.0","instance":"shop-host-15396-83d6dc","params_digest":"0177b3d93aa31e026b77375b2f5ed0a5","repeatable":false,"handed_back":false,"doubt":true,"cancelled":false,"reply":{"version":1,"type":"reply","task_id":"unknown","trace_id":"24198abf492a50cbdb3ab8b334308590","capability":"shop.charge","status":"failed","error":{"code":"outcome_unknown","message":"ConnectionError: The bank hung up. It may or may not have had its effect. Find out whether it did. If not, run `reach dead replay unknown --force`. If so, run `reach settle unknown --result JSON`."},"runtime_ms":0.123,"attempts":1,"agent":"shop@1.0.0","instance":"shop-host-15396-83d6dc","replayed":false,"chunks":0,"streamed":false},"dead":true,"awaits_message":false}
retrying	shop.quote	\N	retrying	1798693364.88688	\N	{"task_id":"retrying","capability":"shop.quote","trace_id":"4d55376dbe3e8fe73bd8c007a1617687","submitted":"46b98a2e948204ef6e36faa136659582","updates":false,"status":"retrying","created_at":1798693364.88688,"updated_at":1798693364.970607,"not_before":1798693365.170607,"attempt":2,"retries":1,"crashes":0,"last_error":{"code":"handler_error","message":"Retry: the handler asked for another attempt"},"token":"host-15396-83d6dc.53","agent":"shop@1.0.0","instance":"shop-host-15396-83d6dc","repeatable":true,"handed_back":false,"doubt":false,"cancelled":false,"dead":false,"awaits_message":false}
running	shop.order	\N	running	1798693364.987707	\N	{"task_id":"running","capability":"shop.order","trace_id":"1da80b9d92bfcf491445dbd56c8944fe","submitted":"fcb490020d9c89ce6c18937cb6de6aed","updates":false,"status":"running","created_at":1798693364.987707,"updated_at":1798693364.991776,"attempt":1,"retries":0,"crashes":0,"owner":"host-15396-83d6dc","token":"host-15396-83d6dc.54","agent":"shop@1.0.0","instance":"shop-host-15396-83d6dc","repeatable":true,"handed_back":false,"doubt":false,"cancelled":false,"dead":false,"awaits_message":false}
charging	shop.charge	charge-2	running	1798693365.003904	\N	{"task_id":"charging","capability":"shop.charge","trace_id":"1341a490be1cf0e356199050d6f8d840","idempotency_key":"charge-2","submitted":"fcb490020d9c89ce6c18937cb6de6aed","updates":false,"status":"running","created_at":1798693365.003904,"updated_at":1798693365.00775,"attempt":1,"retries":0,"crashes":0,"owner":"host-15396-83d6dc","token":"host-15396-83d6dc.55","agent":"shop@1.0.0","instance":"shop-host-15396-83d6dc","params_digest":"fcb490020d9c89ce6c18937cb6de6aed","repeatable":false,"handed_back":false,"doubt":false,"cancelled":false,"dead":false,"awaits_message":false}
delayed	shop.quote	\N	queued	1798693365.021297	4952293365.221297	{"task_id":"delayed","capability":"shop.quote","trace_id":"0f948ca1bd4330c386836c39dcda0cf5","submitted":"a0ff2a2c9c48920a4ab5b1f3733eed40","updates":false,"status":"queued","created_at":1798693365.021297,"updated_at":1798693365.02235,"not_before":1798693365.221297,"expires_at":4952293365.221297,"attempt":1,"retries":0,"crashes":0,"repeatable":true,"handed_back":false,"doubt":false,"cancelled":false,"dead":false,"awaits_message":false}
queued	shop.ship	\N	queued	1798693365.026134	4952293365.026965	{"task_id":"queued","capability":"shop.ship","trace_id":"e953935576a93a420bbb33875b55e535","submitted":"5ea23a7c0ba1c8ca3341324c4557d0ba","updates":false,"status":"queued","created_at":1798693365.026134,"updated_at":1798693365.026965,"expires_at":4952293365.026965,"attempt":1,"retries":0,"crashes":0,"repeatable":true,"handed_back":false,"doubt":false,"cancelled":false,"dead":false,"awaits_message":false}
timeout	shop.ship	\N	timeout	1798693365.029291	4952293365.044807	{"task_id":"timeout","capability":"shop.ship","trace_id":"b56e68eff1d84e991b23f6e6f443b2ee","submitted":"c9593fd847ca03e734332b30a9acc034","updates":false,"status":"timeout","created_at":1798693365.029291,"updated_at":1798693365.044808,"deadline":1798693365.039291,"expires_at":4952293365.044807,"attempt":1,"retries":0,"crashes":0,"repeatable":true,"handed_back":false,"doubt":false,"cancelled":false,"reply":{"version":1,"type":"reply","task_id":"timeout","trace_id":"b56e68eff1d84e991b23f6e6f443b2ee","capability":"shop.ship","status":"timeout","error":{"code":"timeout","message":"The task never started: its deadline passed while it waited in the queue."},"runtime_ms":0.0,"attempts":0,"replayed":false,"chunks":0,"streamed":false},"dead":false,"awaits_message":false}
cancelled	shop.ship	\N	cancelled	1798693365.046373	\N	{"task_id":"cancelled","capability":"shop.ship","trace_id":"974112f060dc620da78f49c2ded870f6","submitted":"9c9692c4410da758f27ed6c1d00668f1","updates":false,"status":"cancelled","created_at":1798693365.046373,"updated_at":1798693365.048639,"attempt":1,"retries":0,"crashes":0,"repeatable":true,"handed_back":false,"doubt":false,"cancelled":true,"reply":{"version":1,"type":"reply","task_id":"cancelled","trace_id":"974112f060dc620da78f49c2ded870f6","capability":"shop.ship","status":"cancelled","error":{"code":"cancelled","message":"The task was cancelled."},"runtime_ms":0.0,"attempts":0,"replayed":false,"chunks":0,"streamed":false},"dead":false,"awaits_message":true}
01a2ca7aa5015b3f7c99e00c732638a4	shop.quote	34caadce23db36c810d9bfb2fbb44242	succeeded	1798693364.993316	\N	{"task_id":"01a2ca7aa5015b3f7c99e00c732638a4","capability":"shop.quote","trace_id":"1da80b9d92bfcf491445dbd56c8944fe","parent_id":"running","idempotency_key":"34caadce23db36c810d9bfb2fbb44242","updates":false,"status":"succeeded","created_at":1798693364.993316,"updated_at":1798693365.073834,"deadline":1798693664.993316,"attempt":1,"retries":0,"crashes":0,"token":"host-15396-83d6dc.56","agent":"shop@1.0.0","instance":"shop-host-15396-83d6dc","params_digest":"25d32814b0c9ecf265f1c30c6c0cc3bb","repeatable":true,"handed_back":false,"doubt":false,"cancelled":false,"reply":{"version":1,"type":"reply","task_id":"01a2ca7aa5015b3f7c99e00c732638a4","trace_id":"1da80b9d92bfcf491445dbd56c8944fe","capability":"shop.quote","status":"succeeded","result":{"item":"part","price":2.5,"tags":["\\350\\214\\266",null]},"runtime_ms":0.17,"attempts":1,"agent":"shop@1.0.0","instance":"shop-host-15396-83d6dc","replayed":false,"chunks":0,"streamed":false},"dead":false,"awaits_message":false,"kept_for":[["shop.order","running"]]}
01a2ca7aa5540b247b8ef79ff081d189	shop.charge	9c3206452b94201370b45be797a33c8e	succeeded	1798693365.076982	\N	{"task_id":"01a2ca7aa5540b247b8ef79ff081d189","capability":"shop.charge","trace_id":"1da80b9d92bfcf491445dbd56c8944fe","parent_id":"running","idempotency_key":"9c3206452b94201370b45be797a33c8e","updates":false,"status":"succeeded","created_at":1798693365.076982,"updated_at":1798693365.080586,"deadline":1798693665.076982,"attempt":1,"retries":0,"crashes":0,"token":"host-15396-83d6dc.57","agent":"shop@1.0.0","instance":"shop-host-15396-83d6dc","step_digest":"25d32814b0c9ecf265f1c30c6c0cc3bb","repeatable":false,"handed_back":false,"doubt":false,"cancelled":false,"reply":{"version":1,"type":"reply","task_id":"01a2ca7aa5540b247b8ef79ff081d189","trace_id":"1da80b9d92bfcf491445dbd56c8944fe","capability":"shop.charge","status":"succeeded","result":{"item":"part","price":2.5,"tags":["\\350\\214\\266",null]},"runtime_ms":0.194,"attempts":1,"agent":"shop@1.0.0","instance":"shop-host-15396-83d6dc","replayed":false,"chunks":0,"streamed":false},"dead":false,"awaits_message":false,"kept_for":[["shop.order","running"]]}
\.


--
-- Name: outbox_number_seq; Type: SEQUENCE SET; Schema: reach; Owner: -
--

SELECT pg_catalog.setval('reach.outbox_number_seq', 1, false);


--
-- Name: cells cells_pkey; Type: CONSTRAINT; Schema: reach; Owner: -
--

ALTER TABLE ONLY reach.cells
    ADD CONSTRAINT cells_pkey PRIMARY KEY (scope, slot);


--
-- Name: leases leases_pkey; Type: CONSTRAINT; Schema: reach; Owner: -
--

ALTER TABLE ONLY reach.leases
    ADD CONSTRAINT leases_pkey PRIMARY KEY (owner);


--
-- Name: lines lines_pkey; Type: CONSTRAINT; Schema: reach; Owner: -
--

ALTER TABLE ONLY reach.lines
    ADD CONSTRAINT lines_pkey PRIMARY KEY (line, member);


--
-- Name: outbox outbox_pkey; Type: CONSTRAINT; Schema: reach; Owner: -
--

ALTER TABLE ONLY reach.outbox
    ADD CONSTRAINT outbox_pkey PRIMARY KEY (number);


--
-- Name: tasks tasks_pkey; Type: CONSTRAINT; Schema: reach; Owner: -
--

ALTER TABLE ONLY reach.tasks
    ADD CONSTRAINT tasks_pkey PRIMARY KEY (task_id);


--
-- Name: cells_expires_at_idx; Type: INDEX; Schema: reach; Owner: -
--

CREATE INDEX cells_expires_at_idx ON reach.cells USING btree (expires_at) WHERE (expires_at IS NOT NULL);


--
-- Name: lines_line_rank_idx; Type: INDEX; Schema: reach; Owner: -
--

CREATE INDEX lines_line_rank_idx ON reach.lines USING btree (line, rank);


--
-- Name: tasks_created_at_idx; Type: INDEX; Schema: reach; Owner: -
--

CREATE INDEX tasks_created_at_idx ON reach.tasks USING btree (created_at);


--
-- Name: tasks_expires_at_idx; Type: INDEX; Schema: reach; Owner: -
--

CREATE INDEX tasks_expires_at_idx ON reach.tasks USING btree (expires_at) WHERE (expires_at IS NOT NULL);


--
-- Name: tasks_key_idx; Type: INDEX; Schema: reach; Owner: -
--

CREATE INDEX tasks_key_idx ON reach.tasks USING btree (key) WHERE (key IS NOT NULL);


--
-- PostgreSQL database dump complete
--

\unrestrict recorded

