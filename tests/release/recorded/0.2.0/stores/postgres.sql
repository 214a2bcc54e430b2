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
entries:meta	id	\N	"3ae00e7f111e"	\N
entries:names	reach.callback	\N	"reach.callback"	\N
entries:capabilities	reach.callback	\N	{"version": 1, "type": "description", "name": "reach.callback", "digest": "9c33b9c5344066b214758689e8b19d66", "description": "Posts a task's reply to its `callback_url`.", "input_schema": {"additionalProperties": false, "properties": {"url": {"title": "Url", "type": "string"}, "reply": {"additionalProperties": true, "title": "Reply", "type": "object"}}, "required": ["url", "reply"], "title": "Params", "type": "object"}, "output_schema": {"additionalProperties": {"type": "integer"}, "type": "object"}, "examples": [], "text_param": null, "graph": null}	\N
entries:lanes	reach.callback@gateway@0	\N	"read c4b3feb9"	\N
entries:names	stock.count	\N	"stock.count"	\N
entries:capabilities	stock.count	\N	{"version": 1, "type": "description", "name": "stock.count", "digest": "60b3b099f38923b11b69a520db18aca5", "description": "", "input_schema": {"additionalProperties": true, "properties": {}, "title": "Params", "type": "object"}, "output_schema": {}, "examples": [], "text_param": null, "graph": null}	\N
turns	rate:shop.quote	\N	1798761065.6604	1798761125.7094
entries:lanes	stock.count@stock@0	\N	"read f5d45a0b"	\N
entries:http_agents	a42006553dd341aba0cca4d96520deb3.heard	\N	1798761064.551065	\N
entries:http_agents	a42006553dd341aba0cca4d96520deb3	\N	{"name": "stock", "route_key": "stock.count", "endpoint": "http://127.0.0.1:27338/count"}	\N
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
entries:lanes	shop.quote@shop@1.0.0	\N	"read ad89e232"	\N
entries:lanes	shop.charge@shop@1.0.0	\N	"read 8f0516f9"	\N
entries:lanes	shop.ship@shop@1.0.0	\N	"read bc09f357"	\N
entries:lanes	shop.report@shop@1.0.0	\N	"read f2b8de65"	\N
entries:lanes	shop.order@shop@1.0.0	\N	"read 0ab86a8a"	\N
entries:names	shop.cost	\N	"shop.quote"	\N
entries:weights	other@2	\N	25	\N
entries:paused	shop.ship	\N	true	\N
claims:shop.quote	quote-1	\N	succeeded	\N
updates:streamed	0000000000000000001	\N	{"seq":1,"attempt":1,"kind":"progress","data":{"fraction":0.5,"message":"half"}}	\N
updates:streamed	0000000000000000002	\N	{"seq":2,"attempt":1,"kind":"chunk","data":"one"}	\N
updates:streamed	0000000000000000003	\N	{"seq":3,"attempt":1,"kind":"chunk","data":{"two":2}}	\N
claims:shop.quote	quote-2	\N	failed	\N
claims:shop.charge	charge-1	\N	unknown	\N
entries:delaying	shop.quote	\N	true	\N
claims:shop.charge	charge-2	\N	charging	\N
claims:shop.quote	34caadce23db36c810d9bfb2fbb44242	\N	01a2ce83ac9da1227836a257c909a462	\N
claims:shop.charge	9c3206452b94201370b45be797a33c8e	\N	01a2ce83acf35c55840fcb4d63bc202a	\N
\.


--
-- Data for Name: leases; Type: TABLE DATA; Schema: reach; Owner: -
--

COPY reach.leases (owner, until) FROM stdin;
host-30599-867609	1798761064.698605
host-30599-46de51	1798761064.702721
host-30599-dc6f97	1798761068.743283
\.


--
-- Data for Name: lines; Type: TABLE DATA; Schema: reach; Owner: -
--

COPY reach.lines (line, member, rank) FROM stdin;
reminders	01a2ce83ac9da1227836a257c909a462	4952361065.713691
reminders	01a2ce83acf35c55840fcb4d63bc202a	4952361065.718319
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
01a2ce83a978180e583b00c071d97ba0	shop.report	\N	succeeded	1798761064.824173	4952361064.831086	{"task_id":"01a2ce83a978180e583b00c071d97ba0","capability":"shop.report","trace_id":"7df06e7dba89dc3712c086b97278e8c8","updates":false,"status":"succeeded","created_at":1798761064.824173,"updated_at":1798761064.831086,"deadline":1798761364.824173,"token":"host-30599-dc6f97.47","agent":"shop@1.0.0","instance":"shop-host-30599-dc6f97","repeatable":true,"awaits_message":false,"reply":{"version":1,"type":"reply","task_id":"01a2ce83a978180e583b00c071d97ba0","trace_id":"7df06e7dba89dc3712c086b97278e8c8","capability":"shop.report","status":"succeeded","result":["one",{"two":2}],"runtime_ms":0.459,"attempts":1,"agent":"shop@1.0.0","instance":"shop-host-30599-dc6f97","replayed":false,"chunks":2,"streamed":true},"dead":false,"doubt":false,"handed_back":false,"expires_at":4952361064.831086}
01a2ce83a97839d5e5102cf063ffab7f	shop.report	\N	succeeded	1798761064.824609	4952361064.831086	{"task_id":"01a2ce83a97839d5e5102cf063ffab7f","capability":"shop.report","trace_id":"e122bbd892dfeaba60a01096649f8cf6","updates":false,"status":"succeeded","created_at":1798761064.824609,"updated_at":1798761064.831086,"deadline":1798761364.824609,"token":"host-30599-dc6f97.48","agent":"shop@1.0.0","instance":"shop-host-30599-dc6f97","repeatable":true,"awaits_message":false,"reply":{"version":1,"type":"reply","task_id":"01a2ce83a97839d5e5102cf063ffab7f","trace_id":"e122bbd892dfeaba60a01096649f8cf6","capability":"shop.report","status":"succeeded","result":["one",{"two":2}],"runtime_ms":0.528,"attempts":1,"agent":"shop@1.0.0","instance":"shop-host-30599-dc6f97","replayed":false,"chunks":2,"streamed":true},"dead":false,"doubt":false,"handed_back":false,"expires_at":4952361064.831086}
succeeded	shop.quote	quote-1	succeeded	1798761064.868089	4952361064.9628315	{"task_id":"succeeded","capability":"shop.quote","trace_id":"c6f71a85df753767ff4acd0d1a3f4cbc","idempotency_key":"quote-1","submitted":"5ea23a7c0ba1c8ca3341324c4557d0ba","updates":false,"status":"succeeded","created_at":1798761064.868089,"updated_at":1798761064.962831,"token":"host-30599-dc6f97.49","agent":"shop@1.0.0","instance":"shop-host-30599-dc6f97","params_digest":"5ea23a7c0ba1c8ca3341324c4557d0ba","repeatable":true,"awaits_message":false,"reply":{"version":1,"type":"reply","task_id":"succeeded","trace_id":"c6f71a85df753767ff4acd0d1a3f4cbc","capability":"shop.quote","status":"succeeded","result":{"item":"tea","price":2.5,"tags":["\\350\\214\\266",null]},"runtime_ms":0.155,"attempts":1,"agent":"shop@1.0.0","instance":"shop-host-30599-dc6f97","replayed":false,"chunks":0,"streamed":false},"dead":false,"doubt":false,"handed_back":false,"expires_at":4952361064.9628315}
replayed	shop.quote	quote-1	succeeded	1798761064.971419	4952361065.066977	{"task_id":"replayed","capability":"shop.quote","trace_id":"350fa50ab25b3e5679c6b770ed4f8da1","idempotency_key":"quote-1","submitted":"5ea23a7c0ba1c8ca3341324c4557d0ba","updates":false,"status":"succeeded","created_at":1798761064.971419,"updated_at":1798761065.066977,"expires_at":4952361065.066977,"reply":{"version":1,"type":"reply","task_id":"replayed","trace_id":"350fa50ab25b3e5679c6b770ed4f8da1","capability":"shop.quote","status":"succeeded","result":{"item":"tea","price":2.5,"tags":["\\350\\214\\266",null]},"runtime_ms":0.155,"attempts":1,"agent":"shop@1.0.0","instance":"shop-host-30599-dc6f97","replayed":true,"chunks":0,"streamed":false}}
keyless	shop.quote	\N	succeeded	1798761065.086591	4952361065.174153	{"task_id":"keyless","capability":"shop.quote","trace_id":"0bd06ed640f396c30c76eb8c92b1a70e","submitted":"98d4ef1bf0060ca1a5e0a84c17766773","callback_url":"https://example.com/hook","updates":false,"status":"succeeded","created_at":1798761065.086591,"updated_at":1798761065.174153,"token":"host-30599-dc6f97.51","agent":"shop@1.0.0","instance":"shop-host-30599-dc6f97","repeatable":true,"awaits_message":false,"reply":{"version":1,"type":"reply","task_id":"keyless","trace_id":"0bd06ed640f396c30c76eb8c92b1a70e","capability":"shop.quote","status":"succeeded","result":{"item":"cup","price":2.5,"tags":["\\350\\214\\266",null]},"runtime_ms":0.155,"attempts":1,"agent":"shop@1.0.0","instance":"shop-host-30599-dc6f97","replayed":false,"chunks":0,"streamed":false},"dead":false,"doubt":false,"handed_back":false,"expires_at":4952361065.174153}
957935e57b49e4554db84a1f17ac506a	reach.callback	\N	queued	1798761065.175182	4952361065.175498	{"task_id":"957935e57b49e4554db84a1f17ac506a","capability":"reach.callback","trace_id":"0bd06ed640f396c30c76eb8c92b1a70e","parent_id":"keyless","updates":false,"status":"queued","created_at":1798761065.175182,"updated_at":1798761065.175498,"expires_at":4952361065.175498}
streamed	shop.report	\N	succeeded	1798761065.185945	4952361065.193876	{"task_id":"streamed","capability":"shop.report","trace_id":"3bc70e5ba3c339af44c923a9c7a875eb","submitted":"e10808d43975dc400731053386849f86","updates":true,"status":"succeeded","created_at":1798761065.185945,"updated_at":1798761065.193876,"token":"host-30599-dc6f97.52","agent":"shop@1.0.0","instance":"shop-host-30599-dc6f97","repeatable":true,"awaits_message":false,"reply":{"version":1,"type":"reply","task_id":"streamed","trace_id":"3bc70e5ba3c339af44c923a9c7a875eb","capability":"shop.report","status":"succeeded","result":["one",{"two":2}],"runtime_ms":1.031,"attempts":1,"agent":"shop@1.0.0","instance":"shop-host-30599-dc6f97","replayed":false,"chunks":2,"streamed":true},"dead":false,"doubt":false,"handed_back":false,"expires_at":4952361065.193876}
rejected	shop.quote	\N	rejected	1798761065.200227	4952361065.280455	{"task_id":"rejected","capability":"shop.quote","trace_id":"8485dfa5af2a1c4a6c8587c79d1ab620","submitted":"e10808d43975dc400731053386849f86","updates":false,"status":"rejected","created_at":1798761065.200227,"updated_at":1798761065.280455,"expires_at":4952361065.280455,"reply":{"version":1,"type":"reply","task_id":"rejected","trace_id":"8485dfa5af2a1c4a6c8587c79d1ab620","capability":"shop.quote","status":"rejected","error":{"code":"invalid_params","message":"Wrong params: item: Field required."},"runtime_ms":0.0,"attempts":0,"replayed":false,"chunks":0,"streamed":false},"awaits_message":false,"dead":true}
buggy	shop.quote	\N	failed	1798761065.396196	4952361065.495773	{"task_id":"buggy","capability":"shop.quote","trace_id":"7e28910808257d80d21b56e7be5ddadb","submitted":"02ddb569f57be958689c489975d310b0","updates":false,"status":"failed","created_at":1798761065.396196,"updated_at":1798761065.495773,"token":"host-30599-dc6f97.55","agent":"shop@1.0.0","instance":"shop-host-30599-dc6f97","repeatable":true,"awaits_message":false,"reply":{"version":1,"type":"reply","task_id":"buggy","trace_id":"7e28910808257d80d21b56e7be5ddadb","capability":"shop.quote","status":"failed","error":{"code":"handler_error","message":"ValueError: A bug."},"runtime_ms":0.084,"attempts":1,"agent":"shop@1.0.0","instance":"shop-host-30599-dc6f97","replayed":false,"chunks":0,"streamed":false},"dead":true,"doubt":false,"handed_back":false,"expires_at":4952361065.495773}
running	shop.order	\N	running	1798761065.624463	\N	{"task_id":"running","capability":"shop.order","trace_id":"0aac3361dd0a6d4ee1e5e18eccb7cf2e","submitted":"fcb490020d9c89ce6c18937cb6de6aed","updates":false,"status":"running","created_at":1798761065.624463,"updated_at":1798761065.627693,"repeatable":true,"awaits_message":false,"owner":"host-30599-dc6f97","token":"host-30599-dc6f97.58","agent":"shop@1.0.0","instance":"shop-host-30599-dc6f97"}
delayed	shop.quote	\N	queued	1798761065.657679	4952361065.857679	{"task_id":"delayed","capability":"shop.quote","trace_id":"97586131d31e72f995a7873f43055224","updates":false,"status":"queued","created_at":1798761065.657679,"not_before":1798761065.857679,"submitted":"a0ff2a2c9c48920a4ab5b1f3733eed40","updated_at":1798761065.6586,"expires_at":4952361065.857679}
failed	shop.quote	quote-2	failed	1798761065.298683	4952361065.38947	{"task_id":"failed","capability":"shop.quote","trace_id":"c1551007e0d53efc21aaaaec2c3b299b","idempotency_key":"quote-2","submitted":"cb951b0f48fdc6442b40fcb4dfcbbcf1","updates":false,"status":"failed","created_at":1798761065.298683,"updated_at":1798761065.38947,"token":"host-30599-dc6f97.54","agent":"shop@1.0.0","instance":"shop-host-30599-dc6f97","params_digest":"cb951b0f48fdc6442b40fcb4dfcbbcf1","repeatable":true,"awaits_message":false,"reply":{"version":1,"type":"reply","task_id":"failed","trace_id":"c1551007e0d53efc21aaaaec2c3b299b","capability":"shop.quote","status":"failed","error":{"code":"SOLD_OUT","message":"None is left.","details":{"item":"gone"}},"runtime_ms":0.093,"attempts":1,"agent":"shop@1.0.0","instance":"shop-host-30599-dc6f97","replayed":false,"chunks":0,"streamed":false},"dead":false,"doubt":false,"handed_back":false,"expires_at":4952361065.38947}
unknown	shop.charge	charge-1	failed	1798761065.512755	\N	{"task_id":"unknown","capability":"shop.charge","trace_id":"77652301a833d1da60ff4eab1578f9c0","idempotency_key":"charge-1","submitted":"0177b3d93aa31e026b77375b2f5ed0a5","updates":false,"status":"failed","created_at":1798761065.512755,"updated_at":1798761065.517995,"token":"host-30599-dc6f97.56","agent":"shop@1.0.0","instance":"shop-host-30599-dc6f97","params_digest":"0177b3d93aa31e026b77375b2f5ed0a5","repeatable":false,"awaits_message":false,"reply":{"version":1,"type":"reply","task_id":"unknown","trace_id":"77652301a833d1da60ff4eab1578f9c0","capability":"shop.charge","status":"failed","error":{"code":"outcome_unknown","message":"ConnectionError: The bank hung up. It may or may not have had its effect. Find out whether it did. If not, run `reach dead replay unknown --force`. If so, run `reach settle unknown --result JSON`."},"runtime_ms":0.082,"attempts":1,"agent":"shop@1.0.0","instance":"shop-host-30599-dc6f97","replayed":false,"chunks":0,"streamed":false},"dead":true,"doubt":true,"handed_back":false}
retrying	shop.quote	\N	retrying	1798761065.527379	\N	{"task_id":"retrying","capability":"shop.quote","trace_id":"51a140255c3a26f470e74cab299b23a7","submitted":"46b98a2e948204ef6e36faa136659582","updates":false,"status":"retrying","created_at":1798761065.527379,"updated_at":1798761065.604364,"token":"host-30599-dc6f97.57","agent":"shop@1.0.0","instance":"shop-host-30599-dc6f97","repeatable":true,"awaits_message":false,"not_before":1798761065.804364,"handed_back":false,"last_error":{"code":"handler_error","message":"Retry: the handler asked for another attempt"},"retries":1,"attempt":2}
charging	shop.charge	charge-2	running	1798761065.64132	\N	{"task_id":"charging","capability":"shop.charge","trace_id":"63d672b234bd1e32afaa275531c42ae3","idempotency_key":"charge-2","submitted":"fcb490020d9c89ce6c18937cb6de6aed","updates":false,"status":"running","created_at":1798761065.64132,"updated_at":1798761065.644535,"repeatable":false,"awaits_message":false,"owner":"host-30599-dc6f97","token":"host-30599-dc6f97.59","agent":"shop@1.0.0","instance":"shop-host-30599-dc6f97","params_digest":"fcb490020d9c89ce6c18937cb6de6aed"}
01a2ce83ac9da1227836a257c909a462	shop.quote	34caadce23db36c810d9bfb2fbb44242	succeeded	1798761065.629034	\N	{"task_id":"01a2ce83ac9da1227836a257c909a462","capability":"shop.quote","trace_id":"0aac3361dd0a6d4ee1e5e18eccb7cf2e","parent_id":"running","idempotency_key":"34caadce23db36c810d9bfb2fbb44242","updates":false,"status":"succeeded","created_at":1798761065.629034,"updated_at":1798761065.713691,"deadline":1798761365.629034,"token":"host-30599-dc6f97.60","agent":"shop@1.0.0","instance":"shop-host-30599-dc6f97","params_digest":"25d32814b0c9ecf265f1c30c6c0cc3bb","repeatable":true,"awaits_message":false,"kept_for":[["shop.order","running"]],"reply":{"version":1,"type":"reply","task_id":"01a2ce83ac9da1227836a257c909a462","trace_id":"0aac3361dd0a6d4ee1e5e18eccb7cf2e","capability":"shop.quote","status":"succeeded","result":{"item":"part","price":2.5,"tags":["\\350\\214\\266",null]},"runtime_ms":0.155,"attempts":1,"agent":"shop@1.0.0","instance":"shop-host-30599-dc6f97","replayed":false,"chunks":0,"streamed":false},"dead":false,"doubt":false,"handed_back":false}
01a2ce83acf35c55840fcb4d63bc202a	shop.charge	9c3206452b94201370b45be797a33c8e	succeeded	1798761065.715591	\N	{"task_id":"01a2ce83acf35c55840fcb4d63bc202a","capability":"shop.charge","trace_id":"0aac3361dd0a6d4ee1e5e18eccb7cf2e","parent_id":"running","idempotency_key":"9c3206452b94201370b45be797a33c8e","updates":false,"status":"succeeded","created_at":1798761065.715591,"updated_at":1798761065.718319,"deadline":1798761365.715591,"token":"host-30599-dc6f97.61","agent":"shop@1.0.0","instance":"shop-host-30599-dc6f97","step_digest":"25d32814b0c9ecf265f1c30c6c0cc3bb","repeatable":false,"awaits_message":false,"kept_for":[["shop.order","running"]],"reply":{"version":1,"type":"reply","task_id":"01a2ce83acf35c55840fcb4d63bc202a","trace_id":"0aac3361dd0a6d4ee1e5e18eccb7cf2e","capability":"shop.charge","status":"succeeded","result":{"item":"part","price":2.5,"tags":["\\350\\214\\266",null]},"runtime_ms":0.137,"attempts":1,"agent":"shop@1.0.0","instance":"shop-host-30599-dc6f97","replayed":false,"chunks":0,"streamed":false},"dead":false,"doubt":false,"handed_back":false}
queued	shop.ship	\N	queued	1798761065.661698	4952361065.662309	{"task_id":"queued","capability":"shop.ship","trace_id":"971e4ef9767eea64a0f2b03ae4e9e33f","updates":false,"status":"queued","created_at":1798761065.661698,"submitted":"5ea23a7c0ba1c8ca3341324c4557d0ba","updated_at":1798761065.662309,"expires_at":4952361065.662309}
timeout	shop.ship	\N	timeout	1798761065.664001	4952361065.678613	{"task_id":"timeout","capability":"shop.ship","trace_id":"bd370c65bbf1298d3187011a332f2a03","submitted":"c9593fd847ca03e734332b30a9acc034","updates":false,"status":"timeout","created_at":1798761065.664001,"updated_at":1798761065.678613,"deadline":1798761065.674001,"expires_at":4952361065.678613,"reply":{"version":1,"type":"reply","task_id":"timeout","trace_id":"bd370c65bbf1298d3187011a332f2a03","capability":"shop.ship","status":"timeout","error":{"code":"timeout","message":"The task never started: its deadline passed while it waited in the queue."},"runtime_ms":0.0,"attempts":0,"replayed":false,"chunks":0,"streamed":false},"awaits_message":false,"dead":false}
cancelled	shop.ship	\N	cancelled	1798761065.679782	\N	{"task_id":"cancelled","capability":"shop.ship","trace_id":"a9422718a863554c1cf35ca930869861","submitted":"9c9692c4410da758f27ed6c1d00668f1","updates":false,"status":"cancelled","created_at":1798761065.679782,"updated_at":1798761065.681492,"cancelled":true,"reply":{"version":1,"type":"reply","task_id":"cancelled","trace_id":"a9422718a863554c1cf35ca930869861","capability":"shop.ship","status":"cancelled","error":{"code":"cancelled","message":"The task was cancelled."},"runtime_ms":0.0,"attempts":0,"replayed":false,"chunks":0,"streamed":false},"awaits_message":true,"dead":false}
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

