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
entries:meta	id	\N	"6dfd6e8a758d"	\N
entries:names	reach.callback	\N	"reach.callback"	\N
entries:capabilities	reach.callback	\N	{"version": 1, "type": "description", "name": "reach.callback", "digest": "9c33b9c5344066b214758689e8b19d66", "description": "Posts a task's reply to its `callback_url`.", "input_schema": {"additionalProperties": false, "properties": {"url": {"title": "Url", "type": "string"}, "reply": {"additionalProperties": true, "title": "Reply", "type": "object"}}, "required": ["url", "reply"], "title": "Params", "type": "object"}, "output_schema": {"additionalProperties": {"type": "integer"}, "type": "object"}, "examples": [], "text_param": null, "graph": null}	\N
entries:lanes	reach.callback@gateway@0	\N	"read fa09defb"	\N
claims:shop.quote	quote-2	\N	failed	\N
entries:names	stock.count	\N	"stock.count"	\N
entries:capabilities	stock.count	\N	{"version": 1, "type": "description", "name": "stock.count", "digest": "60b3b099f38923b11b69a520db18aca5", "description": "", "input_schema": {"additionalProperties": true, "properties": {}, "title": "Params", "type": "object"}, "output_schema": {}, "examples": [], "text_param": null, "graph": null}	\N
entries:lanes	stock.count@stock@0	\N	"read c8eb8676"	\N
entries:http_agents	dc95c50ad16d0a9a149c248f4f3f6f99.heard	\N	1798754151.497867	\N
entries:http_agents	dc95c50ad16d0a9a149c248f4f3f6f99	\N	{"name": "stock", "route_key": "stock.count", "endpoint": "http://127.0.0.1:30333/count"}	\N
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
turns	rate:shop.quote	\N	1798754152.669896	1798754212.718896
entries:lanes	shop.quote@shop@1.0.0	\N	"read 98ca5f49"	\N
entries:lanes	shop.charge@shop@1.0.0	\N	"read afb774c3"	\N
entries:lanes	shop.ship@shop@1.0.0	\N	"read a0e06486"	\N
entries:lanes	shop.report@shop@1.0.0	\N	"read 142fdfa0"	\N
entries:lanes	shop.order@shop@1.0.0	\N	"read 774e25a1"	\N
entries:names	shop.cost	\N	"shop.quote"	\N
entries:weights	other@2	\N	25	\N
entries:paused	shop.ship	\N	true	\N
claims:shop.quote	quote-1	\N	succeeded	\N
updates:streamed	0000000000000000001	\N	{"seq":1,"attempt":1,"kind":"progress","data":{"fraction":0.5,"message":"half"}}	\N
updates:streamed	0000000000000000002	\N	{"seq":2,"attempt":1,"kind":"chunk","data":"one"}	\N
updates:streamed	0000000000000000003	\N	{"seq":3,"attempt":1,"kind":"chunk","data":{"two":2}}	\N
claims:shop.quote	34caadce23db36c810d9bfb2fbb44242	\N	01a2ce1a30bf40a137ff059e0e9f09d4	\N
claims:shop.charge	9c3206452b94201370b45be797a33c8e	\N	01a2ce1a311d5a7af064f8a5092a4a0d	\N
\.


--
-- Data for Name: leases; Type: TABLE DATA; Schema: reach; Owner: -
--

COPY reach.leases (owner, until) FROM stdin;
host-29173-11ebe6	1798754151.628918
host-29173-8a3c17	1798754151.639578
host-29173-4e9c70	1798754155.707005
\.


--
-- Data for Name: lines; Type: TABLE DATA; Schema: reach; Owner: -
--

COPY reach.lines (line, member, rank) FROM stdin;
reminders	01a2ce1a30bf40a137ff059e0e9f09d4	4952354152.729532
reminders	01a2ce1a311d5a7af064f8a5092a4a0d	4952354152.739761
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
01a2ce1a2d7c73b34abf320815ce9f42	shop.report	\N	succeeded	1798754151.804527	4952354151.81212	{"task_id":"01a2ce1a2d7c73b34abf320815ce9f42","capability":"shop.report","trace_id":"e45353a7c7f2f1090ee6f10195661dc5","updates":false,"status":"succeeded","created_at":1798754151.804527,"updated_at":1798754151.81212,"deadline":1798754451.804527,"token":"host-29173-4e9c70.47","agent":"shop@1.0.0","instance":"shop-host-29173-4e9c70","repeatable":true,"awaits_message":false,"reply":{"version":1,"type":"reply","task_id":"01a2ce1a2d7c73b34abf320815ce9f42","trace_id":"e45353a7c7f2f1090ee6f10195661dc5","capability":"shop.report","status":"succeeded","result":["one",{"two":2}],"runtime_ms":0.512,"attempts":1,"agent":"shop@1.0.0","instance":"shop-host-29173-4e9c70","replayed":false,"chunks":2,"streamed":true},"dead":false,"doubt":false,"handed_back":false,"expires_at":4952354151.81212}
01a2ce1a2d7d4f4450831ddde8014d9c	shop.report	\N	succeeded	1798754151.805012	4952354151.81212	{"task_id":"01a2ce1a2d7d4f4450831ddde8014d9c","capability":"shop.report","trace_id":"85106317337a284632a7a2595d3a95f5","updates":false,"status":"succeeded","created_at":1798754151.805012,"updated_at":1798754151.81212,"deadline":1798754451.805012,"token":"host-29173-4e9c70.48","agent":"shop@1.0.0","instance":"shop-host-29173-4e9c70","repeatable":true,"awaits_message":false,"reply":{"version":1,"type":"reply","task_id":"01a2ce1a2d7d4f4450831ddde8014d9c","trace_id":"85106317337a284632a7a2595d3a95f5","capability":"shop.report","status":"succeeded","result":["one",{"two":2}],"runtime_ms":0.577,"attempts":1,"agent":"shop@1.0.0","instance":"shop-host-29173-4e9c70","replayed":false,"chunks":2,"streamed":true},"dead":false,"doubt":false,"handed_back":false,"expires_at":4952354151.81212}
succeeded	shop.quote	quote-1	succeeded	1798754151.858792	4952354151.95631	{"task_id":"succeeded","capability":"shop.quote","trace_id":"52831ca1a0c2fdea0cb478893edfa15c","idempotency_key":"quote-1","submitted":"5ea23a7c0ba1c8ca3341324c4557d0ba","updates":false,"status":"succeeded","created_at":1798754151.858792,"updated_at":1798754151.95631,"token":"host-29173-4e9c70.49","agent":"shop@1.0.0","instance":"shop-host-29173-4e9c70","params_digest":"5ea23a7c0ba1c8ca3341324c4557d0ba","repeatable":true,"awaits_message":false,"reply":{"version":1,"type":"reply","task_id":"succeeded","trace_id":"52831ca1a0c2fdea0cb478893edfa15c","capability":"shop.quote","status":"succeeded","result":{"item":"tea","price":2.5,"tags":["\\350\\214\\266",null]},"runtime_ms":0.204,"attempts":1,"agent":"shop@1.0.0","instance":"shop-host-29173-4e9c70","replayed":false,"chunks":0,"streamed":false},"dead":false,"doubt":false,"handed_back":false,"expires_at":4952354151.95631}
replayed	shop.quote	quote-1	succeeded	1798754151.968468	4952354152.064636	{"task_id":"replayed","capability":"shop.quote","trace_id":"9080a1b65b9f71e44e6cb9760501e847","idempotency_key":"quote-1","submitted":"5ea23a7c0ba1c8ca3341324c4557d0ba","updates":false,"status":"succeeded","created_at":1798754151.968468,"updated_at":1798754152.064636,"expires_at":4952354152.064636,"reply":{"version":1,"type":"reply","task_id":"replayed","trace_id":"9080a1b65b9f71e44e6cb9760501e847","capability":"shop.quote","status":"succeeded","result":{"item":"tea","price":2.5,"tags":["\\350\\214\\266",null]},"runtime_ms":0.204,"attempts":1,"agent":"shop@1.0.0","instance":"shop-host-29173-4e9c70","replayed":true,"chunks":0,"streamed":false}}
keyless	shop.quote	\N	succeeded	1798754152.070797	4952354152.1747265	{"task_id":"keyless","capability":"shop.quote","trace_id":"70e857052cc95f43a4728d4273706b47","submitted":"98d4ef1bf0060ca1a5e0a84c17766773","callback_url":"https://example.com/hook","updates":false,"status":"succeeded","created_at":1798754152.070797,"updated_at":1798754152.174727,"token":"host-29173-4e9c70.51","agent":"shop@1.0.0","instance":"shop-host-29173-4e9c70","repeatable":true,"awaits_message":false,"reply":{"version":1,"type":"reply","task_id":"keyless","trace_id":"70e857052cc95f43a4728d4273706b47","capability":"shop.quote","status":"succeeded","result":{"item":"cup","price":2.5,"tags":["\\350\\214\\266",null]},"runtime_ms":0.18,"attempts":1,"agent":"shop@1.0.0","instance":"shop-host-29173-4e9c70","replayed":false,"chunks":0,"streamed":false},"dead":false,"doubt":false,"handed_back":false,"expires_at":4952354152.1747265}
957935e57b49e4554db84a1f17ac506a	reach.callback	\N	queued	1798754152.176006	4952354152.176483	{"task_id":"957935e57b49e4554db84a1f17ac506a","capability":"reach.callback","trace_id":"70e857052cc95f43a4728d4273706b47","parent_id":"keyless","updates":false,"status":"queued","created_at":1798754152.176006,"updated_at":1798754152.176483,"expires_at":4952354152.176483}
streamed	shop.report	\N	succeeded	1798754152.193317	4952354152.205854	{"task_id":"streamed","capability":"shop.report","trace_id":"6de51cec2c368c714e0af8039ebb3726","submitted":"e10808d43975dc400731053386849f86","updates":true,"status":"succeeded","created_at":1798754152.193317,"updated_at":1798754152.205855,"token":"host-29173-4e9c70.52","agent":"shop@1.0.0","instance":"shop-host-29173-4e9c70","repeatable":true,"awaits_message":false,"reply":{"version":1,"type":"reply","task_id":"streamed","trace_id":"6de51cec2c368c714e0af8039ebb3726","capability":"shop.report","status":"succeeded","result":["one",{"two":2}],"runtime_ms":1.554,"attempts":1,"agent":"shop@1.0.0","instance":"shop-host-29173-4e9c70","replayed":false,"chunks":2,"streamed":true},"dead":false,"doubt":false,"handed_back":false,"expires_at":4952354152.205854}
rejected	shop.quote	\N	rejected	1798754152.210734	4952354152.28518	{"task_id":"rejected","capability":"shop.quote","trace_id":"760d278beb701105b5c660215e5a7799","submitted":"e10808d43975dc400731053386849f86","updates":false,"status":"rejected","created_at":1798754152.210734,"updated_at":1798754152.28518,"expires_at":4952354152.28518,"reply":{"version":1,"type":"reply","task_id":"rejected","trace_id":"760d278beb701105b5c660215e5a7799","capability":"shop.quote","status":"rejected","error":{"code":"invalid_params","message":"Wrong params: item: Field required."},"runtime_ms":0.0,"attempts":0,"replayed":false,"chunks":0,"streamed":false},"awaits_message":false,"dead":true}
buggy	shop.quote	\N	failed	1798754152.401304	4952354152.510331	{"task_id":"buggy","capability":"shop.quote","trace_id":"7e63cd16f4d70a0ab654f870e15fa782","submitted":"02ddb569f57be958689c489975d310b0","updates":false,"status":"failed","created_at":1798754152.401304,"updated_at":1798754152.510331,"token":"host-29173-4e9c70.55","agent":"shop@1.0.0","instance":"shop-host-29173-4e9c70","repeatable":true,"awaits_message":false,"reply":{"version":1,"type":"reply","task_id":"buggy","trace_id":"7e63cd16f4d70a0ab654f870e15fa782","capability":"shop.quote","status":"failed","error":{"code":"handler_error","message":"ValueError: A bug."},"runtime_ms":0.112,"attempts":1,"agent":"shop@1.0.0","instance":"shop-host-29173-4e9c70","replayed":false,"chunks":0,"streamed":false},"dead":true,"doubt":false,"handed_back":false,"expires_at":4952354152.510331}
running	shop.order	\N	running	1798754152.633227	\N	{"task_id":"running","capability":"shop.order","trace_id":"f58f972f997418abe26d56285fc9d326","submitted":"fcb490020d9c89ce6c18937cb6de6aed","updates":false,"status":"running","created_at":1798754152.633227,"updated_at":1798754152.637616,"repeatable":true,"awaits_message":false,"owner":"host-29173-4e9c70","token":"host-29173-4e9c70.58","agent":"shop@1.0.0","instance":"shop-host-29173-4e9c70"}
delayed	shop.quote	\N	queued	1798754152.67001	4952354152.87001	{"task_id":"delayed","capability":"shop.quote","trace_id":"c6ef289e90b3696da9b8801d756566ae","updates":false,"status":"queued","created_at":1798754152.67001,"not_before":1798754152.87001,"submitted":"a0ff2a2c9c48920a4ab5b1f3733eed40","updated_at":1798754152.671,"expires_at":4952354152.87001}
failed	shop.quote	quote-2	failed	1798754152.301842	4952354152.396511	{"task_id":"failed","capability":"shop.quote","trace_id":"a797e27824e743f5348ee95e5c9854c9","idempotency_key":"quote-2","submitted":"cb951b0f48fdc6442b40fcb4dfcbbcf1","updates":false,"status":"failed","created_at":1798754152.301842,"updated_at":1798754152.396511,"token":"host-29173-4e9c70.54","agent":"shop@1.0.0","instance":"shop-host-29173-4e9c70","params_digest":"cb951b0f48fdc6442b40fcb4dfcbbcf1","repeatable":true,"awaits_message":false,"reply":{"version":1,"type":"reply","task_id":"failed","trace_id":"a797e27824e743f5348ee95e5c9854c9","capability":"shop.quote","status":"failed","error":{"code":"SOLD_OUT","message":"None is left.","details":{"item":"gone"}},"runtime_ms":0.094,"attempts":1,"agent":"shop@1.0.0","instance":"shop-host-29173-4e9c70","replayed":false,"chunks":0,"streamed":false},"dead":false,"doubt":false,"handed_back":false,"expires_at":4952354152.396511}
unknown	shop.charge	charge-1	failed	1798754152.531713	\N	{"task_id":"unknown","capability":"shop.charge","trace_id":"87c94457a6c4d608925ee85b27037dee","idempotency_key":"charge-1","submitted":"0177b3d93aa31e026b77375b2f5ed0a5","updates":false,"status":"failed","created_at":1798754152.531713,"updated_at":1798754152.54444,"token":"host-29173-4e9c70.56","agent":"shop@1.0.0","instance":"shop-host-29173-4e9c70","params_digest":"0177b3d93aa31e026b77375b2f5ed0a5","repeatable":false,"awaits_message":false,"reply":{"version":1,"type":"reply","task_id":"unknown","trace_id":"87c94457a6c4d608925ee85b27037dee","capability":"shop.charge","status":"failed","error":{"code":"outcome_unknown","message":"ConnectionError: The bank hung up. It may or may not have had its effect. Find out whether it did. If not, run `reach dead replay unknown --force`. If so, run `reach settle unknown --result JSON`."},"runtime_ms":0.179,"attempts":1,"agent":"shop@1.0.0","instance":"shop-host-29173-4e9c70","replayed":false,"chunks":0,"streamed":false},"dead":true,"doubt":true,"handed_back":false}
retrying	shop.quote	\N	retrying	1798754152.551944	\N	{"task_id":"retrying","capability":"shop.quote","trace_id":"041d7ac47273249aeb1cc67032436cf1","submitted":"46b98a2e948204ef6e36faa136659582","updates":false,"status":"retrying","created_at":1798754152.551944,"updated_at":1798754152.613997,"token":"host-29173-4e9c70.57","agent":"shop@1.0.0","instance":"shop-host-29173-4e9c70","repeatable":true,"awaits_message":false,"not_before":1798754152.813997,"handed_back":false,"last_error":{"code":"handler_error","message":"Retry: the handler asked for another attempt"},"retries":1,"attempt":2}
charging	shop.charge	charge-2	running	1798754152.65232	\N	{"task_id":"charging","capability":"shop.charge","trace_id":"3b0f7093756ee002a5252bd8651f5135","idempotency_key":"charge-2","submitted":"fcb490020d9c89ce6c18937cb6de6aed","updates":false,"status":"running","created_at":1798754152.65232,"updated_at":1798754152.656035,"repeatable":false,"awaits_message":false,"owner":"host-29173-4e9c70","token":"host-29173-4e9c70.59","agent":"shop@1.0.0","instance":"shop-host-29173-4e9c70","params_digest":"fcb490020d9c89ce6c18937cb6de6aed"}
01a2ce1a30bf40a137ff059e0e9f09d4	shop.quote	34caadce23db36c810d9bfb2fbb44242	succeeded	1798754152.63956	\N	{"task_id":"01a2ce1a30bf40a137ff059e0e9f09d4","capability":"shop.quote","trace_id":"f58f972f997418abe26d56285fc9d326","parent_id":"running","idempotency_key":"34caadce23db36c810d9bfb2fbb44242","updates":false,"status":"succeeded","created_at":1798754152.63956,"updated_at":1798754152.729532,"deadline":1798754452.63956,"token":"host-29173-4e9c70.60","agent":"shop@1.0.0","instance":"shop-host-29173-4e9c70","params_digest":"25d32814b0c9ecf265f1c30c6c0cc3bb","repeatable":true,"awaits_message":false,"kept_for":[["shop.order","running"]],"reply":{"version":1,"type":"reply","task_id":"01a2ce1a30bf40a137ff059e0e9f09d4","trace_id":"f58f972f997418abe26d56285fc9d326","capability":"shop.quote","status":"succeeded","result":{"item":"part","price":2.5,"tags":["\\350\\214\\266",null]},"runtime_ms":0.213,"attempts":1,"agent":"shop@1.0.0","instance":"shop-host-29173-4e9c70","replayed":false,"chunks":0,"streamed":false},"dead":false,"doubt":false,"handed_back":false}
01a2ce1a311d5a7af064f8a5092a4a0d	shop.charge	9c3206452b94201370b45be797a33c8e	succeeded	1798754152.733247	\N	{"task_id":"01a2ce1a311d5a7af064f8a5092a4a0d","capability":"shop.charge","trace_id":"f58f972f997418abe26d56285fc9d326","parent_id":"running","idempotency_key":"9c3206452b94201370b45be797a33c8e","updates":false,"status":"succeeded","created_at":1798754152.733247,"updated_at":1798754152.739761,"deadline":1798754452.733247,"token":"host-29173-4e9c70.61","agent":"shop@1.0.0","instance":"shop-host-29173-4e9c70","step_digest":"25d32814b0c9ecf265f1c30c6c0cc3bb","repeatable":false,"awaits_message":false,"kept_for":[["shop.order","running"]],"reply":{"version":1,"type":"reply","task_id":"01a2ce1a311d5a7af064f8a5092a4a0d","trace_id":"f58f972f997418abe26d56285fc9d326","capability":"shop.charge","status":"succeeded","result":{"item":"part","price":2.5,"tags":["\\350\\214\\266",null]},"runtime_ms":0.195,"attempts":1,"agent":"shop@1.0.0","instance":"shop-host-29173-4e9c70","replayed":false,"chunks":0,"streamed":false},"dead":false,"doubt":false,"handed_back":false}
queued	shop.ship	\N	queued	1798754152.676072	4952354152.677071	{"task_id":"queued","capability":"shop.ship","trace_id":"99f084cc2b99f84941fb56a01f8d2b6c","updates":false,"status":"queued","created_at":1798754152.676072,"submitted":"5ea23a7c0ba1c8ca3341324c4557d0ba","updated_at":1798754152.677071,"expires_at":4952354152.677071}
timeout	shop.ship	\N	timeout	1798754152.679907	4952354152.690842	{"task_id":"timeout","capability":"shop.ship","trace_id":"2ec05f9e01e5c35265431e814bf9ecfc","submitted":"c9593fd847ca03e734332b30a9acc034","updates":false,"status":"timeout","created_at":1798754152.679907,"updated_at":1798754152.690842,"deadline":1798754152.689907,"expires_at":4952354152.690842,"reply":{"version":1,"type":"reply","task_id":"timeout","trace_id":"2ec05f9e01e5c35265431e814bf9ecfc","capability":"shop.ship","status":"timeout","error":{"code":"timeout","message":"The task never started: its deadline passed while it waited in the queue."},"runtime_ms":0.0,"attempts":0,"replayed":false,"chunks":0,"streamed":false},"awaits_message":false,"dead":false}
cancelled	shop.ship	\N	cancelled	1798754152.69264	\N	{"task_id":"cancelled","capability":"shop.ship","trace_id":"3d2ec7759f02ff980ae6818d77eba125","submitted":"9c9692c4410da758f27ed6c1d00668f1","updates":false,"status":"cancelled","created_at":1798754152.69264,"updated_at":1798754152.696752,"cancelled":true,"reply":{"version":1,"type":"reply","task_id":"cancelled","trace_id":"3d2ec7759f02ff980ae6818d77eba125","capability":"shop.ship","status":"cancelled","error":{"code":"cancelled","message":"The task was cancelled."},"runtime_ms":0.0,"attempts":0,"replayed":false,"chunks":0,"streamed":false},"awaits_message":true,"dead":false}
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

