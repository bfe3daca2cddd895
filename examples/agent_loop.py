"""A support agent whose conversations outlive its server. It asks a person before a refund.

    pip install 'aion-actors[web,pydantic-ai]'
    python examples/agent_loop.py

Open http://127.0.0.1:8000/ and ask about an order. Kill the server at any point and start it again:
the page reconnects and the agent goes on, with no recorded reply or tool call made twice.

These environment variables are its settings:

AGENT_MODEL  A real model, such as ``openai:gpt-5``, which needs its provider's package and key.
AGENT_PAUSE  The seconds between the words of the scripted model that is used otherwise.
AGENT_PORT   The port on 127.0.0.1. There is no login, so it serves no other address.
AGENT_STORE  The folder that keeps the conversations.
"""

import asyncio
import contextlib
import json
import os
import re
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Annotated

import uvicorn
from fastapi import Body, FastAPI, Header, Request
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import FileResponse, JSONResponse, StreamingResponse
from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults, ModelMessage, RunContext
from pydantic_ai.capabilities import HandleDeferredToolCalls
from pydantic_ai.models import infer_model
from pydantic_ai.models.function import AgentInfo, DeltaToolCall, DeltaToolCalls, FunctionModel

import aion_actors as aion
from aion_actors.integrations.pydantic_ai import AionDurability

MODEL = os.environ.get("AGENT_MODEL")
PAUSE = float(os.environ.get("AGENT_PAUSE", "0.2"))
PORT = int(os.environ.get("AGENT_PORT", "8000"))
STORE = os.environ.get("AGENT_STORE", "agent.aion")


async def scripted(
    messages: list[ModelMessage], info: AgentInfo
) -> AsyncIterator[str | DeltaToolCalls]:
    """Stands in for a language model, so that the example needs no key."""
    last, tool = messages[-1].parts[-1], None
    order = re.search(r"\d{1,9}", str(messages[0].parts[-1].content))
    if order is None:
        text = "Please ask again, with the number of your order."
    elif last.part_kind == "user-prompt":
        text, tool = f"I am sorry to hear that. Let me look up order {order[0]}.", "look_up"
    elif last.tool_name == "look_up":
        text, tool = f"I see that {last.content}, so I will ask for a refund.", "refund"
    else:
        text = f"Here is the outcome: {last.content}"
    for word in text.split():
        yield f"{word} "
        await asyncio.sleep(PAUSE)
    if tool:
        yield {0: DeltaToolCall(tool, json.dumps({"order": int(order[0])}))}


async def ask_a_person(run: RunContext, requests: DeferredToolRequests) -> DeferredToolResults:
    """Workflow code. Each wait holds no thread, and outlasts any number of restarts."""
    ctx, approvals = aion.current_context(), {}
    for call in requests.approvals:
        decision, approved = ctx.promise(bool), False
        question = f"Allow {call.tool_name} with {call.args_as_json_str()}?"
        ctx.stream("chat").write({"question": question, "token": decision.token})
        with contextlib.suppress(TimeoutError, aion.Failure):
            async with ctx.timeout("3d"):
                approved = await decision
        decision.cancel()
        ctx.stream("chat").write({"decision": "Approved." if approved else "Declined."})
        approvals[call.tool_call_id] = approved
    return requests.build_results(approvals=approvals)


agent = Agent(
    infer_model(MODEL) if MODEL else FunctionModel(stream_function=scripted),
    name="support",
    instructions="Help a shop's customer. Look their order up, and refund it if it is damaged.",
    capabilities=[HandleDeferredToolCalls(ask_a_person), AionDurability(stream="chat")],
)


@agent.tool_plain
def look_up(order: int) -> str:
    """Say what is known of an order."""
    return f"order {order} arrived broken"


@agent.tool_plain(requires_approval=True, metadata={"aion": {"retry": aion.Retry(attempts=3)}})
def refund(order: int) -> str:
    """Give the customer's money back."""
    # A real one hands aion.current_activity().idempotency_key to the payment service.
    return f"order {order} is refunded."


@aion.workflow
async def chat(ctx: aion.Context, request: str) -> str:
    ctx.stream("chat").write({"request": request})
    return (await agent.run(request)).output


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with aion.Engine(STORE, [chat], shutdown_grace="1s") as engine:
        app.state.engine = engine.aio
        yield


STATUS_CODES = {
    aion.WorkflowNotFound: 404,
    aion.PromiseNotFound: 404,
    aion.PromiseClosed: 409,
    aion.InvalidValue: 422,
}


async def refuse(request: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, STATUS_CODES[type(error)])


app = FastAPI(lifespan=lifespan, exception_handlers=dict.fromkeys(STATUS_CODES, refuse))
app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])
server = uvicorn.Server(uvicorn.Config(app, host="127.0.0.1", port=PORT))


@app.get("/")
async def page() -> FileResponse:
    return FileResponse(Path(__file__).with_suffix(".html"))


@app.post("/chats", status_code=201)
async def begin(request: Annotated[str, Body(embed=True, min_length=1, max_length=10_000)]) -> str:
    return (await app.state.engine.start(chat, request)).id


@app.post("/decisions", status_code=204)
async def decide(token: Annotated[str, Body()], approved: Annotated[bool, Body()]) -> None:
    await app.state.engine.resolve(token, approved)


@app.get("/chats/{id}")
async def follow(id: str, last_event_id: Annotated[int, Header(ge=0)] = 0) -> StreamingResponse:
    """Server-sent events. A browser that reconnects says which was the last that it got."""
    run = await app.state.engine.get(id)

    async def events() -> AsyncIterator[str]:
        yield "retry: 500\n\n"
        entries = run.stream("chat", after=last_event_id, timeout="1s")
        while not server.should_exit:  # Or uvicorn would not stop while a page was open.
            with contextlib.suppress(TimeoutError):
                async for entry in entries:
                    is_reset = isinstance(entry, aion.StreamReset)
                    data = {"discard": entry.discard} if is_reset else entry.value
                    yield f"id: {entry.offset}\ndata: {json.dumps(data)}\n\n"
                ending = await run.describe()
                yield f"event: end\ndata: {json.dumps(ending.reason or 'Done')}\n\n"
                return

    return StreamingResponse(events(), media_type="text/event-stream")


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        server.run()
