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
entries:meta	id	\N	"98b16f61a077"	\N
turns	check	\N	0	60
entries:names	desk.refund	\N	"desk.refund"	\N
entries:names	desk.ticket	\N	"desk.ticket"	\N
entries:names	desk.chat	\N	"desk.chat"	\N
entries:names	desk.book	\N	"desk.book"	\N
entries:names	desk.unbook	\N	"desk.unbook"	\N
entries:names	desk.report	\N	"desk.report"	\N
entries:capabilities	desk.refund	\N	{"version": 1, "type": "description", "name": "desk.refund", "digest": "f53184607e300a67262f7a91ac2590ca", "description": "", "input_schema": {"additionalProperties": false, "properties": {"order": {"title": "Order", "type": "string"}, "receipt": {"anyOf": [{"description": "A file: the answer of POST /v1/files, or its content as `data`.", "properties": {"kind": {"const": "reach.file"}, "name": {"type": ["string", "null"]}, "content_type": {"type": ["string", "null"]}, "size": {"type": "integer"}, "digest": {"type": "string"}, "data": {"contentEncoding": "base64", "type": "string"}}, "required": ["kind"], "type": "object"}, {"type": "null"}], "default": null, "title": "Receipt"}}, "required": ["order"], "title": "Params", "type": "object"}, "output_schema": {"additionalProperties": true, "type": "object"}, "examples": [], "text_param": "order", "graph": null}	\N
entries:capabilities	desk.ticket	\N	{"version": 1, "type": "description", "name": "desk.ticket", "digest": "b49192ec0b2988770227ca3c573793c9", "description": "", "input_schema": {"additionalProperties": false, "properties": {"order": {"title": "Order", "type": "string"}}, "required": ["order"], "title": "Params", "type": "object"}, "output_schema": {"type": "string"}, "examples": [], "text_param": "order", "graph": null}	\N
entries:capabilities	desk.chat	\N	{"version": 1, "type": "description", "name": "desk.chat", "digest": "8a813ce7ba66da62e5fcb345860318a1", "description": "", "input_schema": {"additionalProperties": false, "properties": {"room": {"title": "Room", "type": "string"}, "text": {"title": "Text", "type": "string"}}, "required": ["room", "text"], "title": "Params", "type": "object"}, "output_schema": {"type": "string"}, "examples": [], "text_param": null, "graph": null}	\N
entries:capabilities	desk.book	\N	{"version": 1, "type": "description", "name": "desk.book", "digest": "6935ea2eb35491c86f2d70d3203a0e6c", "description": "", "input_schema": {"additionalProperties": false, "properties": {"order": {"title": "Order", "type": "string"}}, "required": ["order"], "title": "Params", "type": "object"}, "output_schema": {"type": "null"}, "examples": [], "text_param": "order", "graph": null}	\N
entries:capabilities	desk.unbook	\N	{"version": 1, "type": "description", "name": "desk.unbook", "digest": "5f0b77ddfbf79895de81f63c8598f530", "description": "", "input_schema": {"additionalProperties": false, "properties": {"part": {"title": "Part", "type": "string"}, "order": {"title": "Order", "type": "string"}}, "required": ["part", "order"], "title": "Params", "type": "object"}, "output_schema": {"type": "string"}, "examples": [], "text_param": null, "graph": null}	\N
entries:capabilities	desk.report	\N	{"version": 1, "type": "description", "name": "desk.report", "digest": "d606423f41579db845fc885017bfb4db", "description": "", "input_schema": {"additionalProperties": false, "properties": {}, "title": "Params", "type": "object"}, "output_schema": {"type": "string"}, "examples": [], "text_param": null, "graph": null}	\N
rows:schedules	often	\N	{"schedule":{"name":"often","capability":"desk.report","params":{},"timing":{"every":0.5,"timezone":"UTC"},"overlap":false,"catch_up":3600.0},"declared_at":1798754161.505215,"declared_by":["host-29173-e04569"],"since":{"0504aa39855bfa7d39342644240a5517":1798754161.559135},"timings":{"host-29173-e04569":["0504aa39855bfa7d39342644240a5517"]},"tasks":{"host-29173-e04569":["1154699ed127c3c853725e72e9d48744"]},"paused":true,"last_tick":1798754161.5,"recent":[1798754161.5],"last_run":1798754161.5,"last_task":"2122b0cc277d4517cf26937426c428e5","skipped":{}}	\N
claims:desk.refund	A1	\N	waiting	\N
rows:usage:60:1798754160	["model","desk.refund","acme"]	\N	{"requests":1,"tokens":12}	1798926960
rows:usage:3600:1798750800	["model","desk.refund","acme"]	\N	{"requests":1,"tokens":12}	1806699600
updates:waiting	0000000000000000001	\N	{"seq":1,"attempt":1,"kind":"chunk","data":"\\350\\214\\266","durable":true,"step":"read"}	\N
rows:groupings	desk.chat	\N	{"by":"room","limit":1}	\N
entries:lanes	desk.refund@desk@1.0.0	\N	"read dcd81398"	\N
entries:lanes	desk.ticket@desk@1.0.0	\N	"read 12aea7e4"	\N
entries:lanes	desk.chat@desk@1.0.0	\N	"read bc813828"	\N
entries:lanes	desk.book@desk@1.0.0	\N	"read 614ee1db"	\N
entries:lanes	desk.unbook@desk@1.0.0	\N	"read 16162d5c"	\N
entries:lanes	desk.report@desk@1.0.0	\N	"read d4b066f1"	\N
entries:tokens	billing	\N	{"name": "billing", "role": "caller", "allow": ["desk.*"], "signal": [], "signal_any": [], "meta": {"tenant": "billing"}, "created_at": "2026-12-31T21:56:01.136615Z", "hash": "592efa8c7990352389542647b163255fd2375a71ccc7970777827122d775a6c1"}	\N
envelopes	second	\N	{"request":{"version":1,"type":"request","task_id":"second","capability":"desk.chat","params":{"room":"r1","text":"second"},"created_at":"2026-12-31T21:56:05.100543Z","trace_id":"7772c158c871154cd4c044b3061e2b9f","attached":false,"path":[],"priority":4,"attempt":1,"updates":false,"live":false,"batch":false}}	\N
outputs:unknown	signal:approval	\N	true	\N
outputs:waiting	step:read	\N	{"value":"read A1"}	\N
parked:group:desk.chat	second	\N		\N
rows:budgets	model	\N	{"limits":{"tokens":[1000.0,60.0]},"windows":{"tokens/60":{"5995847206":12.0,"5995847210":12.0,"5995847227":0.0,"5995847217":12.0}},"paused_until":0.0}	\N
envelopes	sleeping	\N	{"request":{"version":1,"type":"request","task_id":"sleeping","capability":"desk.chat","params":{"room":"r1","text":"first"},"created_at":"2026-12-31T21:56:05.063695Z","trace_id":"932050052baf99300a683c1b1b9a6add","attached":false,"path":[],"priority":4,"attempt":1,"updates":false,"live":false,"batch":false},"correlation_id":"sleeping"}	\N
rows:groups:desk.chat	r1	\N	{"out":["sleeping"],"in_line":2,"arrivals":2,"moved_at":1798754165.066792}	\N
outputs:waiting	chunks:read	\N	{"number":1,"spans":[{"step":"read","task_id":"waiting","first":1,"last":1}]}	\N
outputs:waiting	failure:card#1	\N	{"value":{"raised":{"kind":"fail","name":"Fail","arguments":["DECLINED","No money.",null],"traceback":"","transient":false,"cause":null},"class":"reach_mq.protocol.errors:Fail","fields":{}}}	\N
outputs:waiting	step:wallet	\N	{"value":"wallet A1"}	\N
updates:waiting	0000000000000000002	\N	{"seq":2,"attempt":1,"kind":"wait","data":{"task_id":"waiting","name":"approval","question":"Refund A1?","schema":{"type":"boolean"},"until":null},"durable":true}	\N
waits:waiting	approval	\N	{"timeouts":0,"timed_out":false,"open":true,"question":"Refund A1?","data_schema":{"type":"boolean"},"exact":true,"announced_by":"waiting","taken":false}	\N
outputs:waiting	checkpoint	\N	{"task_id":"waiting","seq":2,"chunks":1,"outside_steps":0,"steps":1,"delivered":0}	\N
envelopes	waiting	\N	{"request":{"version":1,"type":"request","task_id":"waiting","capability":"desk.refund","params":{"order":"A1","receipt":{"kind":"reach.file","name":"receipt.txt","size":3,"content_type":"text/plain","digest":"1e472b39b105d349bcd069c4a711b44a2fffb8e274714bb07ecfff69a9a7f67b","data":"MjUw"}},"meta":{"tenant":"acme","_pass":"made up"},"created_at":"2026-12-31T21:56:01.566718Z","trace_id":"58e8f0ce85cf1ae9ebf31c59bb911a26","attached":false,"path":[],"idempotency_key":"A1","priority":4,"attempt":1,"updates":false,"live":false,"batch":false,"requires":["files","meta"]},"correlation_id":"waiting"}	\N
parked:suspended:desk.refund	waiting	\N		\N
ties:waiting	behind:duplicate	\N	{}	\N
envelopes	duplicate	\N	{"request":{"version":1,"type":"request","task_id":"duplicate","capability":"desk.refund","params":{"order":"A1","receipt":{"kind":"reach.file","name":"receipt.txt","size":3,"content_type":"text/plain","digest":"1e472b39b105d349bcd069c4a711b44a2fffb8e274714bb07ecfff69a9a7f67b","data":"MjUw"}},"meta":{"tenant":"acme","_pass":"made up"},"created_at":"2026-12-31T21:56:02.835484Z","trace_id":"5d5d2a72819ac3cf5a99bace9bb2ef7d","attached":false,"path":[],"idempotency_key":"A1","priority":4,"attempt":1,"updates":false,"live":false,"batch":false,"requires":["files","meta"]},"correlation_id":"duplicate"}	\N
parked:key:desk.refund	duplicate	\N		\N
ties:parent	child:6889dd65ad0c34acf4d7866a743d0e12	\N	{"task_id":"16d71fedf8b234a791d6d291a347ba0d","capability":"desk.refund","name":"refund","by":"parent","tries":0,"refused":false,"spent":false,"restarts":0}	\N
claims:desk.refund	df70902f39183eb31452daeda48279df	\N	16d71fedf8b234a791d6d291a347ba0d	\N
updates:16d71fedf8b234a791d6d291a347ba0d	0000000000000000001	\N	{"seq":1,"attempt":1,"kind":"chunk","data":"\\350\\214\\266","durable":true,"step":"read"}	\N
outputs:16d71fedf8b234a791d6d291a347ba0d	step:read	\N	{"value":"read A2"}	\N
outputs:16d71fedf8b234a791d6d291a347ba0d	chunks:read	\N	{"number":1,"spans":[{"step":"read","task_id":"16d71fedf8b234a791d6d291a347ba0d","first":1,"last":1}]}	\N
outputs:16d71fedf8b234a791d6d291a347ba0d	failure:card#1	\N	{"value":{"raised":{"kind":"fail","name":"Fail","arguments":["DECLINED","No money.",null],"traceback":"","transient":false,"cause":null},"class":"reach_mq.protocol.errors:Fail","fields":{}}}	\N
outputs:16d71fedf8b234a791d6d291a347ba0d	step:wallet	\N	{"value":"wallet A2"}	\N
ties:parent	below:16d71fedf8b234a791d6d291a347ba0d	\N	{}	\N
updates:16d71fedf8b234a791d6d291a347ba0d	0000000000000000002	\N	{"seq":2,"attempt":1,"kind":"wait","data":{"task_id":"16d71fedf8b234a791d6d291a347ba0d","name":"approval","question":"Refund A2?","schema":{"type":"boolean"},"until":null},"durable":true}	\N
waits:16d71fedf8b234a791d6d291a347ba0d	approval	\N	{"timeouts":0,"timed_out":false,"open":true,"question":"Refund A2?","data_schema":{"type":"boolean"},"exact":true,"announced_by":"16d71fedf8b234a791d6d291a347ba0d","taken":false}	\N
outputs:16d71fedf8b234a791d6d291a347ba0d	checkpoint	\N	{"task_id":"16d71fedf8b234a791d6d291a347ba0d","seq":2,"chunks":1,"outside_steps":0,"steps":1,"delivered":0}	\N
envelopes	16d71fedf8b234a791d6d291a347ba0d	\N	{"request":{"version":1,"type":"request","task_id":"16d71fedf8b234a791d6d291a347ba0d","capability":"desk.refund","params":{"order":"A2"},"created_at":"2026-12-31T21:56:02.852308Z","trace_id":"6a00600ec3353b8ebc8062e1d8167934","parent_id":"parent","attached":true,"step":"refund","path":["desk.ticket"],"idempotency_key":"df70902f39183eb31452daeda48279df","priority":4,"attempt":1,"updates":false,"live":false,"batch":true,"parent_recorded":true,"called_by":"desk"},"reply_to":"reach.reply.host-29173-e04569","correlation_id":"16d71fedf8b234a791d6d291a347ba0d"}	\N
parked:suspended:desk.refund	16d71fedf8b234a791d6d291a347ba0d	\N		\N
rows:usage:60:1798754160	["model","desk.refund",null]	\N	{"requests":2,"tokens":24}	1798926960
rows:usage:3600:1798750800	["model","desk.refund",null]	\N	{"requests":2,"tokens":24}	1806699600
outputs:5b515c4f8b523dfad3482e77f4d86900	sleep:hold	\N	1798754170.074556	\N
envelopes	parent	\N	{"request":{"version":1,"type":"request","task_id":"parent","capability":"desk.ticket","params":{"order":"A2"},"created_at":"2026-12-31T21:56:02.841407Z","trace_id":"6a00600ec3353b8ebc8062e1d8167934","attached":false,"path":[],"priority":4,"attempt":1,"updates":false,"live":false,"batch":false},"correlation_id":"parent"}	\N
parked:suspended:desk.ticket	parent	\N		\N
updates:unknown	0000000000000000001	\N	{"seq":1,"attempt":1,"kind":"chunk","data":"\\350\\214\\266","durable":true,"step":"read"}	\N
outputs:unknown	step:read	\N	{"value":"read lost"}	\N
outputs:unknown	chunks:read	\N	{"number":1,"spans":[{"step":"read","task_id":"unknown","first":1,"last":1}]}	\N
outputs:unknown	failure:card#1	\N	{"value":{"raised":{"kind":"fail","name":"Fail","arguments":["DECLINED","No money.",null],"traceback":"","transient":false,"cause":null},"class":"reach_mq.protocol.errors:Fail","fields":{}}}	\N
outputs:unknown	step:wallet	\N	{"value":"wallet lost"}	\N
waits:unknown	approval	\N	{"timeouts":0,"timed_out":false,"open":false,"exact":true,"taken":true}	\N
outputs:unknown	request	\N	{"request":{"version":1,"type":"request","task_id":"unknown","capability":"desk.refund","params":{"order":"lost"},"created_at":"2026-12-31T21:56:04.958232Z","trace_id":"958c3f6d647faea1dadfdff34daf7585","attached":false,"path":[],"priority":4,"attempt":1,"updates":false,"live":false,"batch":false},"correlation_id":"unknown"}	\N
outputs:unknown	checkpoint	\N	{"task_id":"unknown","seq":1,"chunks":1,"outside_steps":0,"steps":1,"delivered":0}	\N
claims:desk.book	trip-1	\N	undone	\N
ties:undone	undo-name:flight	\N	1	\N
ties:undone	undo:1	\N	{"request":{"version":1,"type":"request","task_id":"01a2ce1a610325ffea036854c83e1531","capability":"desk.unbook","params":{"part":"flight","order":"quick"},"created_at":"2026-12-31T21:56:04.995542Z","trace_id":"f566a7d5e29a38670f4a93b4b00d6950","parent_id":"undone","attached":false,"step":"undo flight","path":["desk.book"],"idempotency_key":"4fbfb331acd7272b6923bd32e299a47c","priority":4,"attempt":1,"updates":false,"live":false,"batch":false,"parent_recorded":true,"called_by":"desk"}}	\N
outputs:undone	step:flight	\N	{"value":"book flight quick"}	\N
ties:undone	undo-name:hotel	\N	2	\N
ties:undone	undo:2	\N	{"request":{"version":1,"type":"request","task_id":"01a2ce1a610aba7e9fea014727da8619","capability":"desk.unbook","params":{"part":"hotel","order":"quick"},"created_at":"2026-12-31T21:56:05.002074Z","trace_id":"f566a7d5e29a38670f4a93b4b00d6950","parent_id":"undone","attached":false,"step":"undo hotel","path":["desk.book"],"idempotency_key":"0ed9a5fd6c2830af1206a86f373cb2dc","priority":4,"attempt":1,"updates":false,"live":false,"batch":false,"parent_recorded":true,"called_by":"desk"}}	\N
outputs:undone	step:hotel	\N	{"value":"book hotel quick"}	\N
claims:desk.unbook	0ed9a5fd6c2830af1206a86f373cb2dc	\N	54d1f0cc9ae3d0ed3ee5616294f500ca	\N
ties:undoing	undo-name:flight	\N	1	\N
ties:undoing	undo:1	\N	{"request":{"version":1,"type":"request","task_id":"01a2ce1a61221a85762d3fec98bcda2f","capability":"desk.unbook","params":{"part":"flight","order":"slow"},"created_at":"2026-12-31T21:56:05.026385Z","trace_id":"24c87bc0b3640a9691c09e6e1d045d48","parent_id":"undoing","attached":false,"step":"undo flight","path":["desk.book"],"idempotency_key":"d430e4ec70ffec3ea242ded881f567e6","priority":4,"attempt":1,"updates":false,"live":false,"batch":false,"parent_recorded":true,"called_by":"desk"}}	\N
outputs:54d1f0cc9ae3d0ed3ee5616294f500ca	step:unbook	\N	{"value":"unbook hotel quick"}	\N
outputs:undoing	step:flight	\N	{"value":"book flight slow"}	\N
ties:undoing	undo-name:hotel	\N	2	\N
ties:undoing	undo:2	\N	{"request":{"version":1,"type":"request","task_id":"01a2ce1a6129493c6828920b9587127a","capability":"desk.unbook","params":{"part":"hotel","order":"slow"},"created_at":"2026-12-31T21:56:05.033614Z","trace_id":"24c87bc0b3640a9691c09e6e1d045d48","parent_id":"undoing","attached":false,"step":"undo hotel","path":["desk.book"],"idempotency_key":"21d8e890849f2e4d329458cc17eb1752","priority":4,"attempt":1,"updates":false,"live":false,"batch":false,"parent_recorded":true,"called_by":"desk"}}	\N
outputs:undoing	step:hotel	\N	{"value":"book hotel slow"}	\N
claims:desk.unbook	4fbfb331acd7272b6923bd32e299a47c	\N	4ee6da78b47801d42dd4c209ca909c22	\N
outputs:4ee6da78b47801d42dd4c209ca909c22	step:unbook	\N	{"value":"unbook flight quick"}	\N
claims:desk.unbook	21d8e890849f2e4d329458cc17eb1752	\N	5b515c4f8b523dfad3482e77f4d86900	\N
outputs:sleeping	sleep:think	\N	1798754170.0774999	\N
ties:undoing	below:5b515c4f8b523dfad3482e77f4d86900	\N	{}	\N
envelopes	5b515c4f8b523dfad3482e77f4d86900	\N	{"request":{"version":1,"type":"request","task_id":"5b515c4f8b523dfad3482e77f4d86900","capability":"desk.unbook","params":{"part":"hotel","order":"slow"},"created_at":"2026-12-31T21:56:05.062949Z","trace_id":"24c87bc0b3640a9691c09e6e1d045d48","parent_id":"undoing","attached":false,"step":"undo hotel","path":["desk.book"],"idempotency_key":"21d8e890849f2e4d329458cc17eb1752","priority":4,"attempt":1,"updates":false,"live":false,"batch":false,"parent_recorded":true,"called_by":"desk"},"correlation_id":"5b515c4f8b523dfad3482e77f4d86900"}	\N
parked:suspended:desk.unbook	5b515c4f8b523dfad3482e77f4d86900	\N		\N
parked:suspended:desk.chat	sleeping	\N		\N
envelopes	third	\N	{"request":{"version":1,"type":"request","task_id":"third","capability":"desk.chat","params":{"room":"r1","text":"third"},"created_at":"2026-12-31T21:56:05.107639Z","trace_id":"2120961bc6a35795535416d2578a9fad","attached":false,"path":[],"priority":4,"attempt":1,"updates":false,"live":false,"batch":false}}	\N
parked:group:desk.chat	third	\N		\N
\.


--
-- Data for Name: leases; Type: TABLE DATA; Schema: reach; Owner: -
--

COPY reach.leases (owner, until) FROM stdin;
host-29173-e04569	1798754165.164869
\.


--
-- Data for Name: lines; Type: TABLE DATA; Schema: reach; Owner: -
--

COPY reach.lines (line, member, rank) FROM stdin;
waits	["waiting","approval","desk.refund",null]	1798754161.59154
marks	waiting	1799726161.573254
marks	duplicate	1799726162.844409
waits	["16d71fedf8b234a791d6d291a347ba0d","approval","desk.refund",null]	1798754162.884451
marks	16d71fedf8b234a791d6d291a347ba0d	1799726162.850373
marks	parent	1799726162.850373
marks	unknown	1799726164.964789
reminders	54d1f0cc9ae3d0ed3ee5616294f500ca	4952354165.033461
reminders	4ee6da78b47801d42dd4c209ca909c22	4952354165.068094
marks	undoing	1799726165.021953
marks	5b515c4f8b523dfad3482e77f4d86900	1798754170.0784316
marks	sleeping	1798754170.0791004
group:desk.chat:r1	second	105553116266497
group:desk.chat:r1	third	105553116266498
held-up:desk.chat	r1	1798754165.066792
\.


--
-- Data for Name: outbox; Type: TABLE DATA; Schema: reach; Owner: -
--

COPY reach.outbox (number, envelope) FROM stdin;
1	{"request":{"version":1,"type":"request","task_id":"committed","capability":"desk.chat","params":{"room":"r2","text":"committed"},"created_at":"2026-12-31T21:56:05.180765Z","trace_id":"5158cf8a9212df2dc4a3cc1cd27de5ce","attached":false,"path":[],"priority":4,"attempt":1,"updates":false,"live":false,"batch":false},"keep_params":false}
\.


--
-- Data for Name: tasks; Type: TABLE DATA; Schema: reach; Owner: -
--

COPY reach.tasks (task_id, capability, key, status, created_at, expires_at, record) FROM stdin;
waiting	desk.refund	A1	waiting	1798754161.566718	\N	{"task_id":"waiting","capability":"desk.refund","trace_id":"58e8f0ce85cf1ae9ebf31c59bb911a26","idempotency_key":"A1","submitted":"6411ad4c514d832d7139514bca69a06e","meta":{"tenant":"acme"},"updates":true,"status":"waiting","created_at":1798754161.566718,"updated_at":1798754162.716174,"crashes":0,"token":"host-29173-e04569.90","agent":"desk@1.0.0","instance":"desk-host-29173-e04569","params_digest":"6411ad4c514d832d7139514bca69a06e","repeatable":true,"handed_back":false,"awaits_message":false,"parking":{"reason":"suspended","capability":"desk.refund","on":["signal approval"],"asks":true,"listed_as":"suspended"},"journal":{"origin":"waiting","runs":1,"resumed":false,"early":[],"asking":["approval"],"signals":0,"signal_bytes":0,"unsure":{},"above":[],"has_attached":false,"has_behind":true,"settled_children":[],"undos":0,"undos_begun":0,"passed_on":false,"closed":false,"chores":false},"news":1,"renew_at":1799726161.573254,"usage":{"model":{"requests":1,"tokens":12}}}
2122b0cc277d4517cf26937426c428e5	desk.report	\N	succeeded	1798754161.505215	4952354161.52075	{"task_id":"2122b0cc277d4517cf26937426c428e5","capability":"desk.report","trace_id":"2ded706c95f098afca12a6f57b65ca3e","submitted":"e10808d43975dc400731053386849f86","updates":false,"status":"succeeded","created_at":1798754161.505215,"updated_at":1798754161.52075,"scheduled_at":1798754161.5,"token":"host-29173-e04569.89","agent":"desk@1.0.0","instance":"desk-host-29173-e04569","repeatable":true,"awaits_message":false,"news":2,"reply":{"version":1,"type":"reply","task_id":"2122b0cc277d4517cf26937426c428e5","trace_id":"2ded706c95f098afca12a6f57b65ca3e","capability":"desk.report","status":"succeeded","result":"report 2026-12-31T21:56:01.500000+00:00","runtime_ms":0.184,"attempts":1,"agent":"desk@1.0.0","instance":"desk-host-29173-e04569","replayed":false,"chunks":0,"streamed":false},"dead":false,"doubt":false,"handed_back":false,"expires_at":4952354161.52075}
duplicate	desk.refund	A1	queued	1798754162.835484	\N	{"task_id":"duplicate","capability":"desk.refund","trace_id":"5d5d2a72819ac3cf5a99bace9bb2ef7d","idempotency_key":"A1","submitted":"6411ad4c514d832d7139514bca69a06e","meta":{"tenant":"acme"},"updates":false,"status":"queued","created_at":1798754162.835484,"updated_at":1798754162.844409,"renew_at":1799726162.844409,"journal":{"runs":0,"resumed":false,"early":[],"asking":[],"signals":0,"signal_bytes":0,"unsure":{},"above":[],"has_attached":false,"has_behind":false,"settled_children":[],"undos":0,"undos_begun":0,"passed_on":false,"closed":false,"chores":false},"parking":{"reason":"key","capability":"desk.refund","on":["task waiting"],"asks":true,"listed_as":"key"},"news":1}
16d71fedf8b234a791d6d291a347ba0d	desk.refund	df70902f39183eb31452daeda48279df	waiting	1798754162.852308	\N	{"task_id":"16d71fedf8b234a791d6d291a347ba0d","capability":"desk.refund","trace_id":"6a00600ec3353b8ebc8062e1d8167934","parent_id":"parent","depth":1,"idempotency_key":"df70902f39183eb31452daeda48279df","submitted":"39bd228fec6f1f6570c72200a629be9e","updates":true,"status":"waiting","created_at":1798754162.852308,"updated_at":1798754163.958781,"crashes":0,"token":"host-29173-e04569.93","agent":"desk@1.0.0","instance":"desk-host-29173-e04569","step_digest":"39bd228fec6f1f6570c72200a629be9e","repeatable":true,"handed_back":false,"awaits_message":false,"kept_for":[["desk.ticket","parent"]],"kept_with":[["desk.ticket","parent"]],"parking":{"reason":"suspended","capability":"desk.refund","on":["signal approval"],"reader":"reach.reply.host-29173-e04569","asks":true,"listed_as":"suspended"},"journal":{"origin":"16d71fedf8b234a791d6d291a347ba0d","runs":1,"resumed":false,"early":[],"asking":["approval"],"signals":0,"signal_bytes":0,"unsure":{},"above":["parent"],"has_attached":false,"has_behind":false,"settled_children":[],"undos":0,"undos_begun":0,"passed_on":false,"closed":false,"chores":false},"tie":{"journal":"parent","attached":true,"wakes":"end","doomed":false},"news":3,"renew_at":1799726162.850373,"usage":{"model":{"requests":1,"tokens":12}}}
parent	desk.ticket	\N	waiting	1798754162.841407	\N	{"task_id":"parent","capability":"desk.ticket","trace_id":"6a00600ec3353b8ebc8062e1d8167934","submitted":"39bd228fec6f1f6570c72200a629be9e","updates":true,"status":"waiting","created_at":1798754162.841407,"updated_at":1798754164.872647,"token":"host-29173-e04569.92","agent":"desk@1.0.0","instance":"desk-host-29173-e04569","params_digest":"39bd228fec6f1f6570c72200a629be9e","repeatable":true,"awaits_message":false,"journal":{"origin":"parent","runs":1,"resumed":false,"early":[],"asking":[],"signals":0,"signal_bytes":0,"unsure":{},"above":[],"has_attached":true,"has_behind":false,"settled_children":[],"undos":0,"undos_begun":0,"passed_on":false,"closed":false,"chores":false},"renew_at":1799726162.850373,"crashes":0,"parking":{"reason":"suspended","capability":"desk.ticket","on":["child refund"],"asks":false,"listed_as":"suspended"},"news":1,"handed_back":false}
unknown	desk.refund	\N	failed	1798754164.958232	\N	{"task_id":"unknown","capability":"desk.refund","trace_id":"958c3f6d647faea1dadfdff34daf7585","submitted":"44a2fdb542bad6a93be11535a33a78bc","updates":true,"status":"failed","created_at":1798754164.958232,"updated_at":1798754164.984982,"token":"host-29173-e04569.94","agent":"desk@1.0.0","instance":"desk-host-29173-e04569","params_digest":"44a2fdb542bad6a93be11535a33a78bc","repeatable":true,"awaits_message":false,"journal":{"origin":"unknown","runs":1,"resumed":false,"early":[],"asking":[],"signals":1,"signal_bytes":4,"unsure":{"pay":""},"has_attached":false,"has_behind":false,"settled_children":[],"undos":0,"undos_begun":0,"passed_on":false,"closed":true,"chores":false},"renew_at":1799726164.964789,"usage":{"model":{"requests":1,"tokens":12}},"reply":{"version":1,"type":"reply","task_id":"unknown","trace_id":"958c3f6d647faea1dadfdff34daf7585","capability":"desk.refund","status":"failed","error":{"code":"outcome_unknown","message":"The step `pay` raised ConnectionError: The bank hung up. `pay` may or may not have had its effect. Find out whether it did. If not, run `reach dead replay unknown --force`. If so, run `reach settle unknown --result JSON`. With `--failed` in place of `--result`, the handler gets a `Fail` for it."},"runtime_ms":16.759,"attempts":1,"agent":"desk@1.0.0","instance":"desk-host-29173-e04569","replayed":false,"chunks":1,"streamed":false,"usage":{"model":{"requests":1,"tokens":12}}},"dead":true,"doubt":true,"handed_back":false}
second	desk.chat	\N	queued	1798754165.100543	\N	{"task_id":"second","capability":"desk.chat","trace_id":"7772c158c871154cd4c044b3061e2b9f","updates":false,"status":"queued","created_at":1798754165.100543,"submitted":"6e50040bb6f54e9da3d4ef59e2b1bef2","parking":{"reason":"task","capability":"desk.chat","on":[],"asks":false,"listed_as":"group"},"news":1,"place":{"capability":"desk.chat","group":"r1","priority":4,"state":"in_line","below":[],"has_more_below":false},"sent":{"at":0.0,"check_at":0.0,"copies":0},"updated_at":1798754165.102689}
third	desk.chat	\N	queued	1798754165.107639	\N	{"task_id":"third","capability":"desk.chat","trace_id":"2120961bc6a35795535416d2578a9fad","updates":false,"status":"queued","created_at":1798754165.107639,"submitted":"adc2dbd2fc52cd618737e0fcaae33e97","parking":{"reason":"task","capability":"desk.chat","on":[],"asks":false,"listed_as":"group"},"news":1,"place":{"capability":"desk.chat","group":"r1","priority":4,"state":"in_line","below":[],"has_more_below":false},"sent":{"at":0.0,"check_at":0.0,"copies":0},"updated_at":1798754165.110362}
54d1f0cc9ae3d0ed3ee5616294f500ca	desk.unbook	0ed9a5fd6c2830af1206a86f373cb2dc	succeeded	1798754165.016881	\N	{"task_id":"54d1f0cc9ae3d0ed3ee5616294f500ca","capability":"desk.unbook","trace_id":"f566a7d5e29a38670f4a93b4b00d6950","parent_id":"undone","depth":1,"idempotency_key":"0ed9a5fd6c2830af1206a86f373cb2dc","submitted":"f28dba31d6d179b51f1623f03f72915f","updates":true,"status":"succeeded","created_at":1798754165.016881,"updated_at":1798754165.033461,"token":"host-29173-e04569.96","agent":"desk@1.0.0","instance":"desk-host-29173-e04569","step_digest":"f28dba31d6d179b51f1623f03f72915f","repeatable":true,"awaits_message":false,"kept_for":[["desk.book","trip-1"]],"kept_with":[["desk.book","trip-1"]],"journal":{"origin":"54d1f0cc9ae3d0ed3ee5616294f500ca","runs":1,"resumed":false,"early":[],"asking":[],"signals":0,"signal_bytes":0,"unsure":{},"has_attached":false,"has_behind":false,"settled_children":[],"undos":0,"undos_begun":0,"passed_on":false,"closed":true,"chores":false},"tie":{"journal":"undone","attached":false,"wakes":"end","doomed":false},"news":2,"renew_at":1799726164.993627,"reply":{"version":1,"type":"reply","task_id":"54d1f0cc9ae3d0ed3ee5616294f500ca","trace_id":"f566a7d5e29a38670f4a93b4b00d6950","capability":"desk.unbook","status":"succeeded","result":"unbook hotel quick","runtime_ms":6.361,"attempts":1,"agent":"desk@1.0.0","instance":"desk-host-29173-e04569","replayed":false,"chunks":0,"streamed":false},"dead":false,"doubt":false,"handed_back":false}
undoing	desk.book	\N	failed	1798754165.018161	\N	{"task_id":"undoing","capability":"desk.book","trace_id":"24c87bc0b3640a9691c09e6e1d045d48","submitted":"26915cd3721dd0f855613a2460c57350","updates":true,"status":"failed","created_at":1798754165.018161,"updated_at":1798754165.046814,"token":"host-29173-e04569.97","agent":"desk@1.0.0","instance":"desk-host-29173-e04569","params_digest":"26915cd3721dd0f855613a2460c57350","repeatable":true,"handed_back":false,"doubt":false,"reply":{"version":1,"type":"reply","task_id":"undoing","trace_id":"24c87bc0b3640a9691c09e6e1d045d48","capability":"desk.book","status":"failed","error":{"code":"NO_CAR","message":"No car is free."},"runtime_ms":15.881,"attempts":1,"agent":"desk@1.0.0","instance":"desk-host-29173-e04569","replayed":false,"chunks":0,"streamed":false},"dead":false,"awaits_message":false,"journal":{"origin":"undoing","runs":1,"resumed":false,"early":[],"asking":[],"signals":0,"signal_bytes":0,"unsure":{},"has_attached":false,"has_behind":false,"settled_children":[],"undos":2,"undos_begun":1,"undoing":"calling","passed_on":false,"closed":true,"chores":false},"news":1,"renew_at":1799726165.021953}
5b515c4f8b523dfad3482e77f4d86900	desk.unbook	21d8e890849f2e4d329458cc17eb1752	waiting	1798754165.062949	\N	{"task_id":"5b515c4f8b523dfad3482e77f4d86900","capability":"desk.unbook","trace_id":"24c87bc0b3640a9691c09e6e1d045d48","parent_id":"undoing","depth":1,"idempotency_key":"21d8e890849f2e4d329458cc17eb1752","submitted":"e50daf0f2bfaa5b9f22df0e78bb16147","updates":true,"status":"waiting","created_at":1798754165.062949,"updated_at":1798754165.083997,"token":"host-29173-e04569.99","agent":"desk@1.0.0","instance":"desk-host-29173-e04569","step_digest":"e50daf0f2bfaa5b9f22df0e78bb16147","repeatable":true,"awaits_message":false,"kept_for":[["desk.book","undoing"]],"kept_with":[["desk.book","undoing"]],"journal":{"origin":"5b515c4f8b523dfad3482e77f4d86900","runs":1,"resumed":false,"early":[],"asking":[],"signals":0,"signal_bytes":0,"unsure":{},"above":["undoing"],"has_attached":false,"has_behind":false,"settled_children":[],"undos":0,"undos_begun":0,"passed_on":false,"closed":false,"chores":false},"tie":{"journal":"undoing","attached":false,"wakes":"end","doomed":false},"news":3,"renew_at":1799726165.021953,"crashes":0,"parking":{"reason":"suspended","capability":"desk.unbook","until":1798754170.0784316,"on":["sleep hold"],"asks":false,"listed_as":"suspended"},"handed_back":false}
4ee6da78b47801d42dd4c209ca909c22	desk.unbook	4fbfb331acd7272b6923bd32e299a47c	succeeded	1798754165.043317	\N	{"task_id":"4ee6da78b47801d42dd4c209ca909c22","capability":"desk.unbook","trace_id":"f566a7d5e29a38670f4a93b4b00d6950","parent_id":"undone","depth":1,"idempotency_key":"4fbfb331acd7272b6923bd32e299a47c","submitted":"7962dd2c9f987700521f06c1e3d2b7ac","updates":true,"status":"succeeded","created_at":1798754165.043317,"updated_at":1798754165.068094,"token":"host-29173-e04569.98","agent":"desk@1.0.0","instance":"desk-host-29173-e04569","step_digest":"7962dd2c9f987700521f06c1e3d2b7ac","repeatable":true,"awaits_message":false,"kept_for":[["desk.book","trip-1"]],"kept_with":[["desk.book","trip-1"]],"journal":{"origin":"4ee6da78b47801d42dd4c209ca909c22","runs":1,"resumed":false,"early":[],"asking":[],"signals":0,"signal_bytes":0,"unsure":{},"has_attached":false,"has_behind":false,"settled_children":[],"undos":0,"undos_begun":0,"passed_on":false,"closed":true,"chores":false},"tie":{"journal":"undone","attached":false,"wakes":"end","doomed":false},"news":2,"renew_at":1799726164.993627,"reply":{"version":1,"type":"reply","task_id":"4ee6da78b47801d42dd4c209ca909c22","trace_id":"f566a7d5e29a38670f4a93b4b00d6950","capability":"desk.unbook","status":"succeeded","result":"unbook flight quick","runtime_ms":7.354,"attempts":1,"agent":"desk@1.0.0","instance":"desk-host-29173-e04569","replayed":false,"chunks":0,"streamed":false},"dead":false,"doubt":false,"handed_back":false}
sleeping	desk.chat	\N	waiting	1798754165.063695	\N	{"task_id":"sleeping","capability":"desk.chat","trace_id":"932050052baf99300a683c1b1b9a6add","submitted":"da15d594e1d74ff10a7499a2a2a08dd2","updates":true,"status":"waiting","created_at":1798754165.063695,"updated_at":1798754165.086869,"token":"host-29173-e04569.100","agent":"desk@1.0.0","instance":"desk-host-29173-e04569","params_digest":"da15d594e1d74ff10a7499a2a2a08dd2","repeatable":true,"awaits_message":false,"journal":{"origin":"sleeping","runs":1,"resumed":false,"early":[],"asking":[],"signals":0,"signal_bytes":0,"unsure":{},"above":[],"has_attached":false,"has_behind":false,"settled_children":[],"undos":0,"undos_begun":0,"passed_on":false,"closed":false,"chores":false},"news":3,"renew_at":1799726165.074584,"place":{"capability":"desk.chat","group":"r1","priority":4,"state":"out","below":[],"has_more_below":false},"sent":{"at":1798754165.072038,"check_at":1798754175.072038,"copies":0},"crashes":0,"parking":{"reason":"suspended","capability":"desk.chat","until":1798754170.0791004,"on":["sleep think"],"asks":false,"listed_as":"suspended"},"handed_back":false}
undone	desk.book	trip-1	failed	1798754164.989274	4952354165.100485	{"task_id":"undone","capability":"desk.book","trace_id":"f566a7d5e29a38670f4a93b4b00d6950","idempotency_key":"trip-1","submitted":"da605b0c8ea5d4dff3abe902eff75919","updates":true,"status":"failed","created_at":1798754164.989274,"updated_at":1798754165.079965,"token":"host-29173-e04569.95","agent":"desk@1.0.0","instance":"desk-host-29173-e04569","params_digest":"da605b0c8ea5d4dff3abe902eff75919","repeatable":true,"handed_back":false,"doubt":false,"reply":{"version":1,"type":"reply","task_id":"undone","trace_id":"f566a7d5e29a38670f4a93b4b00d6950","capability":"desk.book","status":"failed","error":{"code":"NO_CAR","message":"No car is free."},"runtime_ms":13.886,"attempts":1,"agent":"desk@1.0.0","instance":"desk-host-29173-e04569","replayed":false,"chunks":0,"streamed":false},"dead":false,"awaits_message":false,"journal":{"origin":"undone","runs":1,"resumed":false,"early":[],"asking":[],"signals":0,"signal_bytes":0,"unsure":{},"has_attached":false,"has_behind":false,"settled_children":[],"undos":2,"undos_begun":2,"undoing":"done","passed_on":false,"closed":true,"chores":false},"news":4,"renew_at":1799726164.993627,"expires_at":4952354165.100485}
\.


--
-- Name: outbox_number_seq; Type: SEQUENCE SET; Schema: reach; Owner: -
--

SELECT pg_catalog.setval('reach.outbox_number_seq', 1, true);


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

