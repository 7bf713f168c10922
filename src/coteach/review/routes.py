"""The page's HTTP API. Only the event loop uses the session, so it needs no lock."""

import asyncio
import contextlib
import mimetypes
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from coteach.decisions.editor import Choice, SaveResult
from coteach.errors import CoteachError, UnreadableImageError
from coteach.review import classes, screens, work
from coteach.review.changes import compare_runs
from coteach.review.estimates import estimate_noise
from coteach.review.history import search_history
from coteach.review.images import SIDES
from coteach.review.queues import MAX_MATCHES, Query
from coteach.review.retraining import Retraining
from coteach.review.session import Session
from coteach.storage.findings import Findings
from coteach.storage.migrations.images import is_placeholder
from coteach.storage.reading import read_record

MAX_BODY_BYTES, REPORT_DELAY = 2**23, 1  # seconds
STATIC_TYPES = {
    ".js": "text/javascript",
    ".css": "text/css",
    ".html": "text/html",
    ".svg": "image/svg+xml",
}
Index = Annotated[int, Meta(ge=0)]


class Choices(Struct):
    choices: list[Choice]


class Step(Struct):
    step: Index


class Search(Struct):
    text: str
    limit: Index


class ClassPair(Struct):
    label: str
    other: str


class Location(Struct):
    directory: str
    row: Index


class Row(Struct):
    row: Index


class Text(Struct):
    text: str


class Empty(Struct):
    pass


class ReviewApi:
    """The request handlers. `session` is replaced by the new run's when a retraining finishes."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.retraining: Retraining | None = None
        self._changes: list[tuple[str, str, str]] = []
        self._report_timer: asyncio.TimerHandle | None = None

    def create_application(self) -> Starlette:
        # Windows takes types from its registry, and a browser rejects a file of the wrong type.
        for suffix, media_type in STATIC_TYPES.items():
            mimetypes.add_type(media_type, suffix)
        endpoints: dict[str, tuple[type, Callable[[Any], Awaitable[Any]]]] = {
            "screen": (Query, self._get_screen),
            "estimate": (Query, self._get_estimate),
            "work": (Query, self._get_work),
            "image": (Row, self._describe_row),
            "similar": (Row, self._find_similar),
            "search": (Text, self._search_text),
            "prepare-search": (Empty, self._prepare_search),
            "map": (Empty, self._get_map),
            "add-class": (Text, self._add_class),
            "decisions": (Choices, self._save_choices),
            "revert": (Step, self._revert_step),
            "history": (Search, self._search_history),
            "classes": (Empty, self._get_classes),
            "rename": (ClassPair, self._rename_class),
            "move-block": (ClassPair, self._move_block),
            "relocate": (Location, self._relocate_data),
            "retrain": (Empty, self._start_retraining),
            "cancel-retraining": (Empty, self._cancel_retraining),
        }
        routes = [
            Route("/api/overview", self._get_overview),
            Route("/api/retraining", self._get_retraining),
            *(self._create_route(name, *endpoint) for name, endpoint in endpoints.items()),
            Route("/images/{run}/{size}/{row:int}", self._get_image),
            Mount("/", StaticFiles(directory=Path(__file__).parent / "static", html=True)),
        ]
        errors = [ValueError, LookupError, msgspec.MsgspecError, OSError, RecursionError]
        return Starlette(routes=routes, exception_handlers=dict.fromkeys(errors, _handle_error))

    def _create_route(
        self, name: str, body_type: type, handler: Callable[[Any], Awaitable[Any]]
    ) -> Route:
        async def respond(request: Request) -> Response:
            if int(request.headers["content-length"]) > MAX_BODY_BYTES:
                return PlainTextResponse("The request is too large.", 413)
            body: Any = msgspec.json.decode(await request.body(), type=body_type)
            if request.path_params["run"] != self.session.identity:
                return PlainTextResponse("The review has moved on to a new run. Reload.", 409)
            self.session.refresh()
            return _encode_response(await handler(body))

        return Route(f"/api/{{run}}/{name}", respond, methods=["POST"])

    async def _get_overview(self, _: Request) -> Response:
        self.session.refresh()
        return _encode_response(screens.build_overview(self.session))

    async def _get_screen(self, query: Query) -> Any:
        return screens.build_screen(self.session, query)

    async def _get_estimate(self, query: Query) -> Any:
        inputs = self.session.collect_estimate_inputs(query)
        return inputs and await run_in_threadpool(estimate_noise, inputs)

    async def _get_work(self, query: Query) -> Any:
        return work.describe_work(self._get_open_session(), query)

    async def _describe_row(self, body: Row) -> Any:
        return screens.describe_row(self.session, body.row)

    async def _find_similar(self, body: Row) -> Any:
        finder = self._get_open_session().finder
        return (await run_in_threadpool(finder.find_similar, body.row, MAX_MATCHES)).rows.tolist()

    async def _search_text(self, body: Text) -> Any:
        finder = self._get_open_session().finder
        return (await run_in_threadpool(finder.search_text, body.text, MAX_MATCHES)).rows.tolist()

    async def _prepare_search(self, _: Empty) -> Any:
        """Loads the text tower. Returns the share of the images whose features were measured."""
        finder = self._get_open_session().finder
        await run_in_threadpool(finder.get_encoder)
        assert finder.index.text is not None
        return finder.index.text.measured_count / len(finder.findings)

    async def _get_map(self, _: Empty) -> Any:
        session = self._get_open_session()
        return screens.describe_map(session, await run_in_threadpool(lambda: session.finder.layout))

    def _get_open_session(self) -> Session:
        if self.session.is_sampling:
            raise CoteachError("a spot check hides what the model knows")
        return self.session

    async def _add_class(self, body: Text) -> Any:
        return self.session.add_class(body.text)

    def _schedule_report_update(self) -> None:
        """A spot check's answer is written at once, and other progress in the next pause."""
        session = self.session

        def update_report() -> None:
            with contextlib.suppress(OSError, CoteachError):  # The directory may be read-only.
                session.update_report()

        if self._report_timer:
            self._report_timer.cancel()
        if session.sample.get_decisions():
            update_report()
        else:
            self._report_timer = asyncio.get_running_loop().call_later(REPORT_DELAY, update_report)

    async def _save_choices(self, body: Choices) -> Any:
        return self._describe_result(self.session.save_choices(body.choices))

    async def _revert_step(self, body: Step) -> Any:
        return self._describe_result(self.session.store.revert_step(body.step))

    async def _search_history(self, body: Search) -> Any:
        return search_history(self.session, body.text, body.limit)

    async def _get_classes(self, _: Empty) -> Any:
        return classes.describe_classes(self.session)

    async def _rename_class(self, body: ClassPair) -> Any:
        choice = classes.build_rename_choice(self.session, body.label, body.other)
        return self._describe_result(self.session.save_choices([choice]))

    async def _move_block(self, body: ClassPair) -> Any:
        choices = classes.build_block_choices(self.session, body.label, body.other)
        return self._describe_result(self.session.save_choices(choices))

    def _describe_result(self, result: SaveResult) -> Any:
        self._schedule_report_update()
        renames = self.session.store.renames
        conflicts = [
            {
                "choice": choice,
                "row": self.session.labels.row_by_name.get(choice.image),
                "saved": {
                    "action": saved.action if saved else "",
                    "label": renames.get(saved.label, saved.label) if saved else "",
                },
            }
            for choice, saved in result.conflicts
        ]
        return {"step": result.step, "saved_count": result.saved_count, "conflicts": conflicts}

    async def _get_image(self, request: Request) -> Response:
        session, (run, size, row) = self.session, request.path_params.values()
        is_known = row < len(session.findings) + len(session.dropped)
        if run != session.identity or size not in SIDES or not is_known:
            return PlainTextResponse("No such image.", 404)
        try:
            content, media_type = await run_in_threadpool(
                session.locator.render_image, session.get_source(row), size
            )
        except UnreadableImageError as error:
            return PlainTextResponse(str(error).encode(errors="replace"), 404)
        return Response(content, 200, {"cache-control": "private, max-age=3600"}, media_type)

    async def _relocate_data(self, body: Location) -> None:
        findings = self.session.findings
        digest = self.session.store.get_digest(image := findings.get_cell("image", body.row))
        known_digest = None if is_placeholder(digest, image) else digest
        self.session.locator.relocate_data(
            body.directory, findings.get_source(body.row), known_digest
        )

    async def _start_retraining(self, _: Empty) -> None:
        session = self.session
        if not self.retraining or self.retraining.get_status()["state"] != "running":
            self.retraining = Retraining(
                session.directory,
                session.record,
                session.locator.locate_path,
                session.file.log.path,
            )

    async def _cancel_retraining(self, _: Empty) -> None:
        if retraining := self.retraining:
            self.retraining = None
            await run_in_threadpool(retraining.cancel)

    async def _get_retraining(self, _: Request) -> Response:
        if not (retraining := self.retraining):
            return _encode_response(None)
        status = retraining.get_status()
        if status["state"] == "finished" and self.session.directory != retraining.directory:
            # This blocks the event loop, so that no decision is saved to the old run meanwhile.
            record = read_record(retraining.directory)
            findings = Findings.read(retraining.directory, record.classes)
            old = self.session
            session = Session(retraining.directory, findings, 0, old.log_path, old.load_encoder)
            session.prepare()
            self._changes = compare_runs(old, session)
            self.session = session
        return _encode_response(status | {"run": self.session.identity, "changes": self._changes})


def _encode_response(content: Any) -> Response:
    return Response(msgspec.json.encode(content), media_type="application/json")


async def _handle_error(_: Request, error: Exception) -> Response:
    if isinstance(error, CoteachError | OSError):
        status = 500 if isinstance(error, OSError) else 400
        return PlainTextResponse(str(error).encode(errors="replace"), status)
    return PlainTextResponse("The request is malformed.", 400)
