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
entries:meta	id	\N	"30d97801e626"	\N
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
rows:schedules	often	\N	{"schedule":{"name":"often","capability":"desk.report","params":{},"timing":{"every":0.5,"timezone":"UTC"},"overlap":false,"catch_up":3600.0},"declared_at":1798761074.003348,"declared_by":["host-30599-242503"],"since":{"0504aa39855bfa7d39342644240a5517":1798761074.032474},"timings":{"host-30599-242503":["0504aa39855bfa7d39342644240a5517"]},"tasks":{"host-30599-242503":["1154699ed127c3c853725e72e9d48744"]},"paused":true,"last_tick":1798761074.0,"recent":[1798761074.0],"last_run":1798761074.0,"last_task":"15c0546ab9525fcdd70253a1501d1f2e","skipped":{}}	\N
claims:desk.refund	A1	\N	waiting	\N
rows:usage:60:1798761060	["model","desk.refund","acme"]	\N	{"requests":1,"tokens":12}	1798933860
rows:usage:3600:1798758000	["model","desk.refund","acme"]	\N	{"requests":1,"tokens":12}	1806706800
updates:waiting	0000000000000000001	\N	{"seq":1,"attempt":1,"kind":"chunk","data":"\\350\\214\\266","durable":true,"step":"read"}	\N
rows:groupings	desk.chat	\N	{"by":"room","limit":1}	\N
entries:lanes	desk.refund@desk@1.0.0	\N	"read b03fd285"	\N
entries:lanes	desk.ticket@desk@1.0.0	\N	"read 3ab6501d"	\N
entries:lanes	desk.chat@desk@1.0.0	\N	"read d1592c7e"	\N
entries:lanes	desk.book@desk@1.0.0	\N	"read 9baf5e6b"	\N
entries:lanes	desk.unbook@desk@1.0.0	\N	"read 3b692241"	\N
entries:lanes	desk.report@desk@1.0.0	\N	"read 6eb1d9d3"	\N
entries:tokens	billing	\N	{"name": "billing", "role": "caller", "allow": ["desk.*"], "signal": [], "signal_any": [], "meta": {"tenant": "billing"}, "created_at": "2026-12-31T23:51:13.922156Z", "hash": "e4bd16f739591302af51fbc14937003d6d84a19b969eb6ca3547cd83a9735023"}	\N
envelopes	second	\N	{"request":{"version":1,"type":"request","task_id":"second","capability":"desk.chat","params":{"room":"r1","text":"second"},"created_at":"2026-12-31T23:51:17.444801Z","trace_id":"41209c2f5188c990ee9d8620f18b200d","attached":false,"path":[],"priority":4,"attempt":1,"updates":false,"live":false,"batch":false}}	\N
outputs:unknown	signal:approval	\N	true	\N
parked:group:desk.chat	second	\N		\N
rows:budgets	model	\N	{"limits":{"tokens":[1000.0,60.0]},"windows":{"tokens/60":{"5995870247":12.0,"5995870251":12.0,"5995870268":0.0,"5995870258":12.0}},"paused_until":0.0}	\N
envelopes	sleeping	\N	{"request":{"version":1,"type":"request","task_id":"sleeping","capability":"desk.chat","params":{"room":"r1","text":"first"},"created_at":"2026-12-31T23:51:17.410927Z","trace_id":"5d871e0a1b31717caf854c5249bdc550","attached":false,"path":[],"priority":4,"attempt":1,"updates":false,"live":false,"batch":false},"correlation_id":"sleeping"}	\N
rows:groups:desk.chat	r1	\N	{"out":["sleeping"],"in_line":2,"arrivals":2,"moved_at":1798761077.41415}	\N
outputs:waiting	step:read	\N	{"ended_at":1798761074.0538352,"value":"read A1"}	\N
outputs:waiting	chunks:read	\N	{"number":1,"spans":[{"step":"read","task_id":"waiting","first":1,"last":1}]}	\N
outputs:waiting	failure:card#1	\N	{"ended_at":1798761074.0560708,"value":{"raised":{"kind":"fail","name":"Fail","arguments":["DECLINED","No money.",null],"traceback":"","transient":false,"cause":null},"class":"reach_mq.protocol.errors:Fail","fields":{}}}	\N
outputs:waiting	step:wallet	\N	{"ended_at":1798761074.057308,"value":"wallet A1"}	\N
updates:waiting	0000000000000000002	\N	{"seq":2,"attempt":1,"kind":"wait","data":{"task_id":"waiting","name":"approval","question":"Refund A1?","schema":{"type":"boolean"},"until":null},"durable":true}	\N
waits:waiting	approval	\N	{"timeouts":0,"timed_out":false,"open":true,"question":"Refund A1?","data_schema":{"type":"boolean"},"exact":true,"announced_by":"waiting","taken":false}	\N
outputs:waiting	checkpoint	\N	{"task_id":"waiting","seq":2,"chunks":1,"outside_steps":0,"steps":1,"delivered":0}	\N
envelopes	waiting	\N	{"request":{"version":1,"type":"request","task_id":"waiting","capability":"desk.refund","params":{"order":"A1","receipt":{"kind":"reach.file","name":"receipt.txt","size":3,"content_type":"text/plain","digest":"1e472b39b105d349bcd069c4a711b44a2fffb8e274714bb07ecfff69a9a7f67b","data":"MjUw"}},"meta":{"tenant":"acme","_pass":"made up"},"created_at":"2026-12-31T23:51:14.039986Z","trace_id":"10080a29a8ce5ed5dd80a46cf217146d","attached":false,"path":[],"idempotency_key":"A1","priority":4,"attempt":1,"updates":false,"live":false,"batch":false,"requires":["files","meta"]},"correlation_id":"waiting"}	\N
parked:suspended:desk.refund	waiting	\N		\N
ties:waiting	behind:duplicate	\N	{}	\N
envelopes	duplicate	\N	{"request":{"version":1,"type":"request","task_id":"duplicate","capability":"desk.refund","params":{"order":"A1","receipt":{"kind":"reach.file","name":"receipt.txt","size":3,"content_type":"text/plain","digest":"1e472b39b105d349bcd069c4a711b44a2fffb8e274714bb07ecfff69a9a7f67b","data":"MjUw"}},"meta":{"tenant":"acme","_pass":"made up"},"created_at":"2026-12-31T23:51:15.275709Z","trace_id":"f532515a4c60865391426f411b5e693b","attached":false,"path":[],"idempotency_key":"A1","priority":4,"attempt":1,"updates":false,"live":false,"batch":false,"requires":["files","meta"]},"correlation_id":"duplicate"}	\N
parked:key:desk.refund	duplicate	\N		\N
ties:parent	child:6889dd65ad0c34acf4d7866a743d0e12	\N	{"task_id":"16d71fedf8b234a791d6d291a347ba0d","capability":"desk.refund","name":"refund","by":"parent","tries":0,"refused":false,"spent":false,"restarts":0}	\N
claims:desk.refund	df70902f39183eb31452daeda48279df	\N	16d71fedf8b234a791d6d291a347ba0d	\N
updates:16d71fedf8b234a791d6d291a347ba0d	0000000000000000001	\N	{"seq":1,"attempt":1,"kind":"chunk","data":"\\350\\214\\266","durable":true,"step":"read"}	\N
outputs:16d71fedf8b234a791d6d291a347ba0d	step:read	\N	{"ended_at":1798761075.300603,"value":"read A2"}	\N
outputs:16d71fedf8b234a791d6d291a347ba0d	chunks:read	\N	{"number":1,"spans":[{"step":"read","task_id":"16d71fedf8b234a791d6d291a347ba0d","first":1,"last":1}]}	\N
outputs:16d71fedf8b234a791d6d291a347ba0d	failure:card#1	\N	{"ended_at":1798761075.3021686,"value":{"raised":{"kind":"fail","name":"Fail","arguments":["DECLINED","No money.",null],"traceback":"","transient":false,"cause":null},"class":"reach_mq.protocol.errors:Fail","fields":{}}}	\N
outputs:16d71fedf8b234a791d6d291a347ba0d	step:wallet	\N	{"ended_at":1798761075.3030272,"value":"wallet A2"}	\N
ties:parent	below:16d71fedf8b234a791d6d291a347ba0d	\N	{}	\N
updates:16d71fedf8b234a791d6d291a347ba0d	0000000000000000002	\N	{"seq":2,"attempt":1,"kind":"wait","data":{"task_id":"16d71fedf8b234a791d6d291a347ba0d","name":"approval","question":"Refund A2?","schema":{"type":"boolean"},"until":null},"durable":true}	\N
waits:16d71fedf8b234a791d6d291a347ba0d	approval	\N	{"timeouts":0,"timed_out":false,"open":true,"question":"Refund A2?","data_schema":{"type":"boolean"},"exact":true,"announced_by":"16d71fedf8b234a791d6d291a347ba0d","taken":false}	\N
outputs:16d71fedf8b234a791d6d291a347ba0d	checkpoint	\N	{"task_id":"16d71fedf8b234a791d6d291a347ba0d","seq":2,"chunks":1,"outside_steps":0,"steps":1,"delivered":0}	\N
envelopes	16d71fedf8b234a791d6d291a347ba0d	\N	{"request":{"version":1,"type":"request","task_id":"16d71fedf8b234a791d6d291a347ba0d","capability":"desk.refund","params":{"order":"A2"},"created_at":"2026-12-31T23:51:15.285818Z","trace_id":"c8e6396c281ea6f3f5d3f8eed0e480e9","parent_id":"parent","attached":true,"step":"refund","path":["desk.ticket"],"idempotency_key":"df70902f39183eb31452daeda48279df","priority":4,"attempt":1,"updates":false,"live":false,"batch":true,"parent_recorded":true,"called_by":"desk"},"reply_to":"reach.reply.host-30599-242503","correlation_id":"16d71fedf8b234a791d6d291a347ba0d"}	\N
parked:suspended:desk.refund	16d71fedf8b234a791d6d291a347ba0d	\N		\N
rows:usage:60:1798761060	["model","desk.refund",null]	\N	{"requests":2,"tokens":24}	1798933860
rows:usage:3600:1798758000	["model","desk.refund",null]	\N	{"requests":2,"tokens":24}	1806706800
envelopes	parent	\N	{"request":{"version":1,"type":"request","task_id":"parent","capability":"desk.ticket","params":{"order":"A2"},"created_at":"2026-12-31T23:51:15.280925Z","trace_id":"c8e6396c281ea6f3f5d3f8eed0e480e9","attached":false,"path":[],"priority":4,"attempt":1,"updates":false,"live":false,"batch":false},"correlation_id":"parent"}	\N
parked:suspended:desk.ticket	parent	\N		\N
updates:unknown	0000000000000000001	\N	{"seq":1,"attempt":1,"kind":"chunk","data":"\\350\\214\\266","durable":true,"step":"read"}	\N
outputs:unknown	step:read	\N	{"ended_at":1798761077.3573413,"value":"read lost"}	\N
outputs:unknown	chunks:read	\N	{"number":1,"spans":[{"step":"read","task_id":"unknown","first":1,"last":1}]}	\N
outputs:unknown	failure:card#1	\N	{"ended_at":1798761077.3591073,"value":{"raised":{"kind":"fail","name":"Fail","arguments":["DECLINED","No money.",null],"traceback":"","transient":false,"cause":null},"class":"reach_mq.protocol.errors:Fail","fields":{}}}	\N
outputs:unknown	step:wallet	\N	{"ended_at":1798761077.3599875,"value":"wallet lost"}	\N
waits:unknown	approval	\N	{"timeouts":0,"timed_out":false,"open":false,"exact":true,"taken":true}	\N
outputs:unknown	request	\N	{"request":{"version":1,"type":"request","task_id":"unknown","capability":"desk.refund","params":{"order":"lost"},"created_at":"2026-12-31T23:51:17.340418Z","trace_id":"9170cef98d7509a5a2e2fba070ceb982","attached":false,"path":[],"priority":4,"attempt":1,"updates":false,"live":false,"batch":false},"correlation_id":"unknown"}	\N
outputs:unknown	checkpoint	\N	{"task_id":"unknown","seq":1,"chunks":1,"outside_steps":0,"steps":1,"delivered":0}	\N
claims:desk.book	trip-1	\N	undone	\N
ties:undone	undo-name:flight	\N	1	\N
ties:undone	undo:1	\N	{"request":{"version":1,"type":"request","task_id":"01a2ce83da7e617029d67521b74613c6","capability":"desk.unbook","params":{"part":"flight","order":"quick"},"created_at":"2026-12-31T23:51:17.374733Z","trace_id":"ea81373f4447623862bf036cd97c3b07","parent_id":"undone","attached":false,"step":"undo flight","path":["desk.book"],"idempotency_key":"4fbfb331acd7272b6923bd32e299a47c","priority":4,"attempt":1,"updates":false,"live":false,"batch":false,"parent_recorded":true,"called_by":"desk"}}	\N
outputs:undone	step:flight	\N	{"ended_at":1798761077.3773181,"value":"book flight quick"}	\N
ties:undone	undo-name:hotel	\N	2	\N
ties:undone	undo:2	\N	{"request":{"version":1,"type":"request","task_id":"01a2ce83da821f7b5e28b234314b7727","capability":"desk.unbook","params":{"part":"hotel","order":"quick"},"created_at":"2026-12-31T23:51:17.378562Z","trace_id":"ea81373f4447623862bf036cd97c3b07","parent_id":"undone","attached":false,"step":"undo hotel","path":["desk.book"],"idempotency_key":"0ed9a5fd6c2830af1206a86f373cb2dc","priority":4,"attempt":1,"updates":false,"live":false,"batch":false,"parent_recorded":true,"called_by":"desk"}}	\N
outputs:undone	step:hotel	\N	{"ended_at":1798761077.3805673,"value":"book hotel quick"}	\N
ties:undoing	undo-name:flight	\N	1	\N
ties:undoing	undo:1	\N	{"request":{"version":1,"type":"request","task_id":"01a2ce83da8eca9514afbe86d543bd97","capability":"desk.unbook","params":{"part":"flight","order":"slow"},"created_at":"2026-12-31T23:51:17.390892Z","trace_id":"782f19633cae523b972a090cfbffb8f4","parent_id":"undoing","attached":false,"step":"undo flight","path":["desk.book"],"idempotency_key":"d430e4ec70ffec3ea242ded881f567e6","priority":4,"attempt":1,"updates":false,"live":false,"batch":false,"parent_recorded":true,"called_by":"desk"}}	\N
claims:desk.unbook	0ed9a5fd6c2830af1206a86f373cb2dc	\N	54d1f0cc9ae3d0ed3ee5616294f500ca	\N
outputs:undoing	step:flight	\N	{"ended_at":1798761077.3961327,"value":"book flight slow"}	\N
outputs:54d1f0cc9ae3d0ed3ee5616294f500ca	step:unbook	\N	{"ended_at":1798761077.3963323,"value":"unbook hotel quick"}	\N
ties:undoing	undo-name:hotel	\N	2	\N
ties:undoing	undo:2	\N	{"request":{"version":1,"type":"request","task_id":"01a2ce83da95c1196b8db39011031dfa","capability":"desk.unbook","params":{"part":"hotel","order":"slow"},"created_at":"2026-12-31T23:51:17.397678Z","trace_id":"782f19633cae523b972a090cfbffb8f4","parent_id":"undoing","attached":false,"step":"undo hotel","path":["desk.book"],"idempotency_key":"21d8e890849f2e4d329458cc17eb1752","priority":4,"attempt":1,"updates":false,"live":false,"batch":false,"parent_recorded":true,"called_by":"desk"}}	\N
outputs:undoing	step:hotel	\N	{"ended_at":1798761077.4010208,"value":"book hotel slow"}	\N
claims:desk.unbook	4fbfb331acd7272b6923bd32e299a47c	\N	4ee6da78b47801d42dd4c209ca909c22	\N
outputs:4ee6da78b47801d42dd4c209ca909c22	step:unbook	\N	{"ended_at":1798761077.4149005,"value":"unbook flight quick"}	\N
claims:desk.unbook	21d8e890849f2e4d329458cc17eb1752	\N	5b515c4f8b523dfad3482e77f4d86900	\N
outputs:sleeping	sleep:think	\N	1798761082.4248111	\N
outputs:5b515c4f8b523dfad3482e77f4d86900	sleep:hold	\N	1798761082.4269369	\N
parked:suspended:desk.chat	sleeping	\N		\N
ties:undoing	below:5b515c4f8b523dfad3482e77f4d86900	\N	{}	\N
envelopes	5b515c4f8b523dfad3482e77f4d86900	\N	{"request":{"version":1,"type":"request","task_id":"5b515c4f8b523dfad3482e77f4d86900","capability":"desk.unbook","params":{"part":"hotel","order":"slow"},"created_at":"2026-12-31T23:51:17.416991Z","trace_id":"782f19633cae523b972a090cfbffb8f4","parent_id":"undoing","attached":false,"step":"undo hotel","path":["desk.book"],"idempotency_key":"21d8e890849f2e4d329458cc17eb1752","priority":4,"attempt":1,"updates":false,"live":false,"batch":false,"parent_recorded":true,"called_by":"desk"},"correlation_id":"5b515c4f8b523dfad3482e77f4d86900"}	\N
parked:suspended:desk.unbook	5b515c4f8b523dfad3482e77f4d86900	\N		\N
envelopes	third	\N	{"request":{"version":1,"type":"request","task_id":"third","capability":"desk.chat","params":{"room":"r1","text":"third"},"created_at":"2026-12-31T23:51:17.448771Z","trace_id":"141f70274ab01ac494fbfceb050f87b8","attached":false,"path":[],"priority":4,"attempt":1,"updates":false,"live":false,"batch":false}}	\N
parked:group:desk.chat	third	\N		\N
\.


--
-- Data for Name: leases; Type: TABLE DATA; Schema: reach; Owner: -
--

COPY reach.leases (owner, until) FROM stdin;
host-30599-242503	1798761077.478796
\.


--
-- Data for Name: lines; Type: TABLE DATA; Schema: reach; Owner: -
--

COPY reach.lines (line, member, rank) FROM stdin;
waits	["waiting","approval","desk.refund",null]	1798761074.059528
marks	waiting	1799733074.044652
marks	duplicate	1799733075.282039
waits	["16d71fedf8b234a791d6d291a347ba0d","approval","desk.refund",null]	1798761075.305761
marks	16d71fedf8b234a791d6d291a347ba0d	1799733075.284297
marks	parent	1799733075.284297
marks	unknown	1799733077.349261
reminders	54d1f0cc9ae3d0ed3ee5616294f500ca	4952361077.401101
marks	undoing	1799733077.388602
reminders	4ee6da78b47801d42dd4c209ca909c22	4952361077.426911
marks	sleeping	1798761082.4255307
marks	5b515c4f8b523dfad3482e77f4d86900	1798761082.4277546
group:desk.chat:r1	second	105553116266497
group:desk.chat:r1	third	105553116266498
held-up:desk.chat	r1	1798761077.41415
\.


--
-- Data for Name: outbox; Type: TABLE DATA; Schema: reach; Owner: -
--

COPY reach.outbox (number, envelope) FROM stdin;
1	{"request":{"version":1,"type":"request","task_id":"committed","capability":"desk.chat","params":{"room":"r2","text":"committed"},"created_at":"2026-12-31T23:51:17.490343Z","trace_id":"28efc5d73d790d4a7ad3ceff67a27e12","attached":false,"path":[],"priority":4,"attempt":1,"updates":false,"live":false,"batch":false},"keep_params":false}
\.


--
-- Data for Name: tasks; Type: TABLE DATA; Schema: reach; Owner: -
--

COPY reach.tasks (task_id, capability, key, status, created_at, expires_at, record) FROM stdin;
15c0546ab9525fcdd70253a1501d1f2e	desk.report	\N	succeeded	1798761074.003348	4952361074.01387	{"task_id":"15c0546ab9525fcdd70253a1501d1f2e","capability":"desk.report","trace_id":"6736837457db9052716affcf32ebad91","submitted":"e10808d43975dc400731053386849f86","updates":false,"status":"succeeded","created_at":1798761074.003348,"updated_at":1798761074.01387,"scheduled_at":1798761074.0,"token":"host-30599-242503.89","agent":"desk@1.0.0","instance":"desk-host-30599-242503","repeatable":true,"awaits_message":false,"news":2,"reply":{"version":1,"type":"reply","task_id":"15c0546ab9525fcdd70253a1501d1f2e","trace_id":"6736837457db9052716affcf32ebad91","capability":"desk.report","status":"succeeded","result":"report 2026-12-31T23:51:14+00:00","runtime_ms":0.147,"attempts":1,"agent":"desk@1.0.0","instance":"desk-host-30599-242503","replayed":false,"chunks":0,"streamed":false},"dead":false,"doubt":false,"handed_back":false,"expires_at":4952361074.01387}
waiting	desk.refund	A1	waiting	1798761074.039986	\N	{"task_id":"waiting","capability":"desk.refund","trace_id":"10080a29a8ce5ed5dd80a46cf217146d","idempotency_key":"A1","submitted":"6411ad4c514d832d7139514bca69a06e","meta":{"tenant":"acme"},"updates":true,"status":"waiting","created_at":1798761074.039986,"updated_at":1798761075.199838,"crashes":0,"token":"host-30599-242503.90","agent":"desk@1.0.0","instance":"desk-host-30599-242503","params_digest":"6411ad4c514d832d7139514bca69a06e","repeatable":true,"handed_back":false,"awaits_message":false,"parking":{"reason":"suspended","capability":"desk.refund","on":["signal approval"],"asks":true,"listed_as":"suspended"},"journal":{"origin":"waiting","runs":1,"resumed":false,"early":[],"asking":["approval"],"signals":0,"signal_bytes":0,"unsure":{},"above":[],"has_attached":false,"has_behind":true,"settled_children":[],"undos":0,"undos_begun":0,"passed_on":false,"closed":false,"chores":false},"news":1,"renew_at":1799733074.044652,"usage":{"model":{"requests":1,"tokens":12}}}
duplicate	desk.refund	A1	queued	1798761075.275709	\N	{"task_id":"duplicate","capability":"desk.refund","trace_id":"f532515a4c60865391426f411b5e693b","idempotency_key":"A1","submitted":"6411ad4c514d832d7139514bca69a06e","meta":{"tenant":"acme"},"updates":false,"status":"queued","created_at":1798761075.275709,"updated_at":1798761075.282039,"renew_at":1799733075.282039,"journal":{"runs":0,"resumed":false,"early":[],"asking":[],"signals":0,"signal_bytes":0,"unsure":{},"above":[],"has_attached":false,"has_behind":false,"settled_children":[],"undos":0,"undos_begun":0,"passed_on":false,"closed":false,"chores":false},"parking":{"reason":"key","capability":"desk.refund","on":["task waiting"],"asks":true,"listed_as":"key"},"news":1}
16d71fedf8b234a791d6d291a347ba0d	desk.refund	df70902f39183eb31452daeda48279df	waiting	1798761075.285818	\N	{"task_id":"16d71fedf8b234a791d6d291a347ba0d","capability":"desk.refund","trace_id":"c8e6396c281ea6f3f5d3f8eed0e480e9","parent_id":"parent","depth":1,"idempotency_key":"df70902f39183eb31452daeda48279df","submitted":"39bd228fec6f1f6570c72200a629be9e","updates":true,"status":"waiting","created_at":1798761075.285818,"updated_at":1798761076.439587,"crashes":0,"token":"host-30599-242503.93","agent":"desk@1.0.0","instance":"desk-host-30599-242503","step_digest":"39bd228fec6f1f6570c72200a629be9e","repeatable":true,"handed_back":false,"awaits_message":false,"kept_for":[["desk.ticket","parent"]],"kept_with":[["desk.ticket","parent"]],"parking":{"reason":"suspended","capability":"desk.refund","on":["signal approval"],"reader":"reach.reply.host-30599-242503","asks":true,"listed_as":"suspended"},"journal":{"origin":"16d71fedf8b234a791d6d291a347ba0d","runs":1,"resumed":false,"early":[],"asking":["approval"],"signals":0,"signal_bytes":0,"unsure":{},"above":["parent"],"has_attached":false,"has_behind":false,"settled_children":[],"undos":0,"undos_begun":0,"passed_on":false,"closed":false,"chores":false},"tie":{"journal":"parent","attached":true,"wakes":"end","doomed":false},"news":3,"renew_at":1799733075.284297,"usage":{"model":{"requests":1,"tokens":12}}}
parent	desk.ticket	\N	waiting	1798761075.280925	\N	{"task_id":"parent","capability":"desk.ticket","trace_id":"c8e6396c281ea6f3f5d3f8eed0e480e9","submitted":"39bd228fec6f1f6570c72200a629be9e","updates":true,"status":"waiting","created_at":1798761075.280925,"updated_at":1798761077.307197,"token":"host-30599-242503.92","agent":"desk@1.0.0","instance":"desk-host-30599-242503","params_digest":"39bd228fec6f1f6570c72200a629be9e","repeatable":true,"awaits_message":false,"journal":{"origin":"parent","runs":1,"resumed":false,"early":[],"asking":[],"signals":0,"signal_bytes":0,"unsure":{},"above":[],"has_attached":true,"has_behind":false,"settled_children":[],"undos":0,"undos_begun":0,"passed_on":false,"closed":false,"chores":false},"renew_at":1799733075.284297,"crashes":0,"parking":{"reason":"suspended","capability":"desk.ticket","on":["child refund"],"asks":false,"listed_as":"suspended"},"news":1,"handed_back":false}
unknown	desk.refund	\N	failed	1798761077.340418	\N	{"task_id":"unknown","capability":"desk.refund","trace_id":"9170cef98d7509a5a2e2fba070ceb982","submitted":"44a2fdb542bad6a93be11535a33a78bc","updates":true,"status":"failed","created_at":1798761077.340418,"updated_at":1798761077.366548,"token":"host-30599-242503.94","agent":"desk@1.0.0","instance":"desk-host-30599-242503","params_digest":"44a2fdb542bad6a93be11535a33a78bc","repeatable":true,"awaits_message":false,"journal":{"origin":"unknown","runs":1,"resumed":false,"early":[],"asking":[],"signals":1,"signal_bytes":4,"unsure":{"pay":""},"has_attached":false,"has_behind":false,"settled_children":[],"undos":0,"undos_begun":0,"passed_on":false,"closed":true,"chores":false},"renew_at":1799733077.349261,"usage":{"model":{"requests":1,"tokens":12}},"reply":{"version":1,"type":"reply","task_id":"unknown","trace_id":"9170cef98d7509a5a2e2fba070ceb982","capability":"desk.refund","status":"failed","error":{"code":"outcome_unknown","message":"The step `pay` raised ConnectionError: The bank hung up. `pay` may or may not have had its effect. Find out whether it did. If not, run `reach dead replay unknown --force`. If so, run `reach settle unknown --result JSON`. With `--failed` in place of `--result`, the handler gets a `Fail` for it."},"runtime_ms":13.887,"attempts":1,"agent":"desk@1.0.0","instance":"desk-host-30599-242503","replayed":false,"chunks":1,"streamed":false,"usage":{"model":{"requests":1,"tokens":12}}},"dead":true,"doubt":true,"handed_back":false}
second	desk.chat	\N	queued	1798761077.444801	\N	{"task_id":"second","capability":"desk.chat","trace_id":"41209c2f5188c990ee9d8620f18b200d","updates":false,"status":"queued","created_at":1798761077.444801,"submitted":"6e50040bb6f54e9da3d4ef59e2b1bef2","parking":{"reason":"task","capability":"desk.chat","on":[],"asks":false,"listed_as":"group"},"news":1,"place":{"capability":"desk.chat","group":"r1","priority":4,"state":"in_line","below":[],"has_more_below":false},"sent":{"at":0.0,"check_at":0.0,"copies":0},"updated_at":1798761077.446461}
third	desk.chat	\N	queued	1798761077.448771	\N	{"task_id":"third","capability":"desk.chat","trace_id":"141f70274ab01ac494fbfceb050f87b8","updates":false,"status":"queued","created_at":1798761077.448771,"submitted":"adc2dbd2fc52cd618737e0fcaae33e97","parking":{"reason":"task","capability":"desk.chat","on":[],"asks":false,"listed_as":"group"},"news":1,"place":{"capability":"desk.chat","group":"r1","priority":4,"state":"in_line","below":[],"has_more_below":false},"sent":{"at":0.0,"check_at":0.0,"copies":0},"updated_at":1798761077.449834}
undone	desk.book	trip-1	failed	1798761077.370099	4952361077.436428	{"task_id":"undone","capability":"desk.book","trace_id":"ea81373f4447623862bf036cd97c3b07","idempotency_key":"trip-1","submitted":"da605b0c8ea5d4dff3abe902eff75919","updates":true,"status":"failed","created_at":1798761077.370099,"updated_at":1798761077.43329,"token":"host-30599-242503.95","agent":"desk@1.0.0","instance":"desk-host-30599-242503","params_digest":"da605b0c8ea5d4dff3abe902eff75919","repeatable":true,"handed_back":false,"doubt":false,"reply":{"version":1,"type":"reply","task_id":"undone","trace_id":"ea81373f4447623862bf036cd97c3b07","capability":"desk.book","status":"failed","error":{"code":"NO_CAR","message":"No car is free."},"runtime_ms":7.024,"attempts":1,"agent":"desk@1.0.0","instance":"desk-host-30599-242503","replayed":false,"chunks":0,"streamed":false},"dead":false,"awaits_message":false,"journal":{"origin":"undone","runs":1,"resumed":false,"early":[],"asking":[],"signals":0,"signal_bytes":0,"unsure":{},"has_attached":false,"has_behind":false,"settled_children":[],"undos":2,"undos_begun":2,"undoing":"done","passed_on":false,"closed":true,"chores":false},"news":4,"renew_at":1799733077.373159,"expires_at":4952361077.436428}
54d1f0cc9ae3d0ed3ee5616294f500ca	desk.unbook	0ed9a5fd6c2830af1206a86f373cb2dc	succeeded	1798761077.388602	\N	{"task_id":"54d1f0cc9ae3d0ed3ee5616294f500ca","capability":"desk.unbook","trace_id":"ea81373f4447623862bf036cd97c3b07","parent_id":"undone","depth":1,"idempotency_key":"0ed9a5fd6c2830af1206a86f373cb2dc","submitted":"f28dba31d6d179b51f1623f03f72915f","updates":true,"status":"succeeded","created_at":1798761077.388602,"updated_at":1798761077.401101,"token":"host-30599-242503.97","agent":"desk@1.0.0","instance":"desk-host-30599-242503","step_digest":"f28dba31d6d179b51f1623f03f72915f","repeatable":true,"awaits_message":false,"kept_for":[["desk.book","trip-1"]],"kept_with":[["desk.book","trip-1"]],"journal":{"origin":"54d1f0cc9ae3d0ed3ee5616294f500ca","runs":1,"resumed":false,"early":[],"asking":[],"signals":0,"signal_bytes":0,"unsure":{},"has_attached":false,"has_behind":false,"settled_children":[],"undos":0,"undos_begun":0,"passed_on":false,"closed":true,"chores":false},"tie":{"journal":"undone","attached":false,"wakes":"end","doomed":false},"news":2,"renew_at":1799733077.373159,"reply":{"version":1,"type":"reply","task_id":"54d1f0cc9ae3d0ed3ee5616294f500ca","trace_id":"ea81373f4447623862bf036cd97c3b07","capability":"desk.unbook","status":"succeeded","result":"unbook hotel quick","runtime_ms":3.032,"attempts":1,"agent":"desk@1.0.0","instance":"desk-host-30599-242503","replayed":false,"chunks":0,"streamed":false},"dead":false,"doubt":false,"handed_back":false}
undoing	desk.book	\N	failed	1798761077.384742	\N	{"task_id":"undoing","capability":"desk.book","trace_id":"782f19633cae523b972a090cfbffb8f4","submitted":"26915cd3721dd0f855613a2460c57350","updates":true,"status":"failed","created_at":1798761077.384742,"updated_at":1798761077.404656,"token":"host-30599-242503.96","agent":"desk@1.0.0","instance":"desk-host-30599-242503","params_digest":"26915cd3721dd0f855613a2460c57350","repeatable":true,"handed_back":false,"doubt":false,"reply":{"version":1,"type":"reply","task_id":"undoing","trace_id":"782f19633cae523b972a090cfbffb8f4","capability":"desk.book","status":"failed","error":{"code":"NO_CAR","message":"No car is free."},"runtime_ms":12.88,"attempts":1,"agent":"desk@1.0.0","instance":"desk-host-30599-242503","replayed":false,"chunks":0,"streamed":false},"dead":false,"awaits_message":false,"journal":{"origin":"undoing","runs":1,"resumed":false,"early":[],"asking":[],"signals":0,"signal_bytes":0,"unsure":{},"has_attached":false,"has_behind":false,"settled_children":[],"undos":2,"undos_begun":1,"undoing":"calling","passed_on":false,"closed":true,"chores":false},"news":1,"renew_at":1799733077.388602}
4ee6da78b47801d42dd4c209ca909c22	desk.unbook	4fbfb331acd7272b6923bd32e299a47c	succeeded	1798761077.407432	\N	{"task_id":"4ee6da78b47801d42dd4c209ca909c22","capability":"desk.unbook","trace_id":"ea81373f4447623862bf036cd97c3b07","parent_id":"undone","depth":1,"idempotency_key":"4fbfb331acd7272b6923bd32e299a47c","submitted":"7962dd2c9f987700521f06c1e3d2b7ac","updates":true,"status":"succeeded","created_at":1798761077.407432,"updated_at":1798761077.426911,"token":"host-30599-242503.98","agent":"desk@1.0.0","instance":"desk-host-30599-242503","step_digest":"7962dd2c9f987700521f06c1e3d2b7ac","repeatable":true,"awaits_message":false,"kept_for":[["desk.book","trip-1"]],"kept_with":[["desk.book","trip-1"]],"journal":{"origin":"4ee6da78b47801d42dd4c209ca909c22","runs":1,"resumed":false,"early":[],"asking":[],"signals":0,"signal_bytes":0,"unsure":{},"has_attached":false,"has_behind":false,"settled_children":[],"undos":0,"undos_begun":0,"passed_on":false,"closed":true,"chores":false},"tie":{"journal":"undone","attached":false,"wakes":"end","doomed":false},"news":2,"renew_at":1799733077.373159,"reply":{"version":1,"type":"reply","task_id":"4ee6da78b47801d42dd4c209ca909c22","trace_id":"ea81373f4447623862bf036cd97c3b07","capability":"desk.unbook","status":"succeeded","result":"unbook flight quick","runtime_ms":10.357,"attempts":1,"agent":"desk@1.0.0","instance":"desk-host-30599-242503","replayed":false,"chunks":0,"streamed":false},"dead":false,"doubt":false,"handed_back":false}
sleeping	desk.chat	\N	waiting	1798761077.410927	\N	{"task_id":"sleeping","capability":"desk.chat","trace_id":"5d871e0a1b31717caf854c5249bdc550","submitted":"da15d594e1d74ff10a7499a2a2a08dd2","updates":true,"status":"waiting","created_at":1798761077.410927,"updated_at":1798761077.429862,"token":"host-30599-242503.99","agent":"desk@1.0.0","instance":"desk-host-30599-242503","params_digest":"da15d594e1d74ff10a7499a2a2a08dd2","repeatable":true,"awaits_message":false,"journal":{"origin":"sleeping","runs":1,"resumed":false,"early":[],"asking":[],"signals":0,"signal_bytes":0,"unsure":{},"above":[],"has_attached":false,"has_behind":false,"settled_children":[],"undos":0,"undos_begun":0,"passed_on":false,"closed":false,"chores":false},"news":3,"renew_at":1799733077.423042,"place":{"capability":"desk.chat","group":"r1","priority":4,"state":"out","below":[],"has_more_below":false},"sent":{"at":1798761077.418903,"check_at":1798761087.418903,"copies":0},"crashes":0,"parking":{"reason":"suspended","capability":"desk.chat","until":1798761082.4255307,"on":["sleep think"],"asks":false,"listed_as":"suspended"},"handed_back":false}
5b515c4f8b523dfad3482e77f4d86900	desk.unbook	21d8e890849f2e4d329458cc17eb1752	waiting	1798761077.416991	\N	{"task_id":"5b515c4f8b523dfad3482e77f4d86900","capability":"desk.unbook","trace_id":"782f19633cae523b972a090cfbffb8f4","parent_id":"undoing","depth":1,"idempotency_key":"21d8e890849f2e4d329458cc17eb1752","submitted":"e50daf0f2bfaa5b9f22df0e78bb16147","updates":true,"status":"waiting","created_at":1798761077.416991,"updated_at":1798761077.431639,"token":"host-30599-242503.100","agent":"desk@1.0.0","instance":"desk-host-30599-242503","step_digest":"e50daf0f2bfaa5b9f22df0e78bb16147","repeatable":true,"awaits_message":false,"kept_for":[["desk.book","undoing"]],"kept_with":[["desk.book","undoing"]],"journal":{"origin":"5b515c4f8b523dfad3482e77f4d86900","runs":1,"resumed":false,"early":[],"asking":[],"signals":0,"signal_bytes":0,"unsure":{},"above":["undoing"],"has_attached":false,"has_behind":false,"settled_children":[],"undos":0,"undos_begun":0,"passed_on":false,"closed":false,"chores":false},"tie":{"journal":"undoing","attached":false,"wakes":"end","doomed":false},"news":3,"renew_at":1799733077.388602,"crashes":0,"parking":{"reason":"suspended","capability":"desk.unbook","until":1798761082.4277546,"on":["sleep hold"],"asks":false,"listed_as":"suspended"},"handed_back":false}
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

