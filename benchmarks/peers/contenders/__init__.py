"""One module for each library. All publish persistent, confirmed messages, and ack after the handler.

A contender takes URL, QUEUE, WINDOW, OPTIONS and the handler `echo` from `common`, and has:

serve()     The worker, sync or async. It consumes from QUEUE until it is killed. DBOS has none.
Client      Async: start(), close(), send(payload), and call(payload), which gives the reply.
            Blocking: send(payload), and call(payload), which gives a function that waits for the reply.
            For durable steps: run_steps(payload), which passes it through STEPS steps that each `echo` it.
WORKLOADS   Only if those are not seq, rpc and fire.
"""
