"""One sandbox's gate. It alone sends requests to the guest, and only those that it has admitted."""

import asyncio
import copy
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from stockade import runtime
from stockade.errors import ApprovalDenied, FileError, PolicyViolation, SandboxClosed, StockadeError
from stockade.gate import approval
from stockade.gate.actions import Action, only_reads_under
from stockade.gate.approval import POLICY, ApprovalRequest, Approver, Decision
from stockade.gate.audit.masking import MASK
from stockade.gate.audit.store import new_id
from stockade.gate.audit.trail import Trail
from stockade.gate.network import Spent
from stockade.gate.network.access import Access
from stockade.gate.screening import Screened, only_puts_files_inside, screen
from stockade.policy import Policy
from stockade.policy.domains import Target
from stockade.protocol import messages, wire
from stockade.protocol.channel import Channel, Stream
from stockade.results import Denial, Execution, Finding

if TYPE_CHECKING:
    from stockade.gate.network.proxy import Proxy

_MOST_DENIALS = 100
_FINDINGS_IN_MESSAGE = 5
_MOST_ENCODED_INLINE = 4  # requests; an upload may have so many that other sandboxes would wait for a second
_APPROVAL_KINDS: dict[str, approval.Kind] = {
    "code": "code",
    "command": "command",
    "input": "command",
    "file": "file",
    "tool": "tool",
    "desktop": "tool",
}
_BY_POLICY = Decision(True, POLICY)

# What the gate sends for its own purposes, with no action.
_Unrecorded = messages.Configure | messages.Measure | messages.Locate | messages.Dial | messages.SnapshotRequest
# Each request and its encoding, by its id().
_Judged = dict[int, tuple[messages.Request, bytes]]


class Permit:
    """The right to carry out one action. Leaving its `async with` ends that right, and records how the action ended."""

    def __init__(self, gate: "Gate", action_id: str, action: Action, judged: _Judged, screened: Screened) -> None:
        self._gate = gate
        self._channel = gate._channel
        self._judged = judged
        self._reads_under = action.reads_under
        self._dials = tuple(action.dials)
        self._kernel = action.kernel
        self._is_own = action.is_own
        self.id = action_id
        self.is_background = False  # it may last as long as the sandbox, so nothing waits for it
        self.findings = screened.findings
        self.input_language = screened.input_language
        self.denials: list[Denial] = []
        self.result: Execution | dict[str, Any] = {}
        self.output_so_far: Callable[[], dict[str, str]] | None = None  # of an execution, should it be cut short

    def open(self, request: messages.Request, *, may_idle: bool = False) -> Stream:
        """Sends one of the action's own requests, as it was when the gate judged it, and only once."""
        if judged := self._judged.get(id(request)):
            payload = judged[1]
            if not isinstance(request, messages.Helper):  # the agent can kill that, and it then has to start again
                del self._judged[id(request)]
        elif self._reads_under is not None and only_reads_under(request, self._reads_under):
            payload = wire.encode(request)
        else:
            raise StockadeError(f"The gate has not admitted this {type(request).__name__} request, so it was not sent.")
        return self._channel.open(payload, may_idle=may_idle)

    async def dial(self) -> Stream | None:
        """A connection to the first of the action's `dials` that answers, in whichever instance runs now."""
        return await self._gate.find_server(self._dials)

    async def record_input(self, piece: memoryview) -> None:
        """A program that streams in on stdin could not be screened, but it is recorded before it is sent."""
        body = {"code": bytes(piece).decode(errors="replace"), "process": self.id, "size": len(piece)}
        await self._gate.trail.record("input", new_id(), {**body, "decision": {"allow": True}}, POLICY)

    async def record_kill(self) -> None:
        """Afterwards, since nothing may keep a process from being killed."""
        body = {"code": "kill the process", "process": self.id, "decision": {"allow": True}}
        await self._gate.trail.record_afterwards("control", new_id(), body)

    def note(self, denial: Denial) -> None:
        if len(self.denials) < _MOST_DENIALS and denial not in self.denials:
            self.denials.append(denial)

    async def __aenter__(self) -> Self:
        self._gate._under_way.add(self)
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        await self._end(error)

    async def _end(self, error: BaseException | None) -> None:
        if self not in self._gate._under_way:  # the gate ended it, as the sandbox closed
            return
        self._gate._under_way.remove(self)
        if not self._is_own:  # or pausing for idleness would put off `idle_timeout`
            self._gate.last_call = time.monotonic()
        output = self.output_so_far() if error and self.output_so_far else {}
        self._judged, self._dials, self._reads_under, self.output_so_far = {}, (), None, None
        if isinstance(self.result, Execution) and self.result.error and not self.result.state_kept:
            self._gate.forget_aliases(self._kernel)
        await self._gate.trail.record_outcome(self.id, error or self.result, output)


class Gate:
    _channel: Channel  # the present instance's

    def __init__(
        self,
        policy: Policy,
        approver: Approver | None,
        trail: Trail,
        grants: dict[str, Decision],
        spent: Spent,
        wake: Callable[[], Awaitable[None]],
        access: Access,
    ) -> None:
        """`grants` and `spent` are parts of the sandbox's record, which the gate keeps up to date.

        `wake` returns once an instance runs, since the sandbox may have paused while an action was being approved.
        """
        self._wake = wake
        self.access = access
        self._caller = runtime.detached_caller()  # where an approver or a secret's function runs for a connection
        self._asking_about_hosts = asyncio.Lock()
        self.last_call = time.monotonic()
        self._policy = policy
        self._approver = approver
        self.trail = trail
        self._granted = grants
        self._spent = spent
        self._review = policy.review
        if policy.review == "auto":
            self._review = "ask" if approver or any(mount.writable for mount in policy.mounts) else "log"
        self.aliases: dict[int, Mapping[str, str]] = {}  # by kernel
        self._released: asyncio.Event | None = None  # there is one while the agent is held back
        self._under_way: set[Permit] = set()
        self._questions: dict[asyncio.Task[Decision], set[str]] = {}  # with the rules whose grant answers each
        self._proxy: Proxy | None = None

    def attach(
        self,
        channel: Channel,
        env: Mapping[str, str],
        lifetime: float,
        watched: Sequence[str] = (),
        first_on_path: Sequence[str] = (),
        functions: str = "",
        default_env: Mapping[str, str] = {},
    ) -> None:
        """Guards this instance from now on. It takes requests in order, so nothing need wait for the first."""
        self._channel, policy = channel, self._policy
        self.aliases.clear()
        channel.services = {"proxy": self._serve_connection}
        watched = [*watched, *(mount.guest for mount in policy.mounts if mount.writable)]
        env = {**default_env, **self.access.environment(), **env}
        self._send(
            messages.Configure(
                env,
                policy.max_output,
                policy.modules,
                policy.commands,
                lifetime,
                watched,
                policy.workdir,
                first_on_path,
                functions,
                self.access.places(),
            )
        )

    async def admit(self, action: Action) -> Permit:
        """Policy, analysis, approval and audit, in that order. Raises if any of them says no."""
        is_large = len(action.requests) > _MOST_ENCODED_INLINE
        judged = await runtime.in_thread(lambda: _encoded(action)) if is_large else _encoded(action)
        if not action.is_own:
            self._caller = runtime.detached_caller()
            await self._wait_for_turn(action)
        action_id = new_id()
        screened = await screen(action, self._policy, self.aliases.get(action.kernel, {}), self._locate)
        self.trail.hide({name: value for name, value in action.env.items() if name not in screened.env_as_code})
        flagged = [finding for finding in screened.findings if finding.is_flagged]
        # Here only a writable mount turned review on, and nobody could say yes.
        asks_nobody = self._policy.review == "auto" and self._review == "ask" and not self._approver
        if flagged and asks_nobody and await only_puts_files_inside(action, self._policy, self._locate):
            flagged = [finding for finding in flagged if finding.rule != "sensitive-path"]
        refusal: Exception | None = None
        if screened.violation:
            decision = Decision(False, POLICY, screened.violation.message)
            refusal = PolicyViolation(screened.violation.message, screened.violation.rule)
        elif flagged and self._review == "block":
            decision = Decision(False, POLICY, f'The policy\'s `review` rule is "block". {_listed(flagged)}')
            refusal = PolicyViolation(f"{decision.reason} Code without these findings is allowed.", "review")
        elif action.by:
            decision = Decision(True, action.by)
        elif action.kind in _APPROVAL_KINDS and (self._review == "always" or (flagged and self._review == "ask")):
            decision = await self._seek_approval(action_id, action, screened, flagged)
            refusal = None if decision.allow else ApprovalDenied(_denial_text(decision, flagged))
        else:
            decision = _BY_POLICY
        await self.trail.record_action(action_id, action, screened, decision)
        if refusal:
            raise refusal
        if screened.aliases is not None:
            self.aliases[action.kernel] = screened.aliases
        if not action.is_own:
            try:
                if self._released:  # a person took over while this was being approved
                    await self._wait_for_turn(action)
                await self._wake()
            except BaseException as error:
                await self.trail.record_outcome(action_id, error)
                raise
        return Permit(self, action_id, action, judged, screened)

    async def set_network(self, policy: Policy, access: Access) -> None:
        self._policy, self.access = policy, access
        for name in [name for name in self._granted if name.startswith(approval.HOST_GRANT)]:
            del self._granted[name]
        if self._proxy:
            await self._proxy.narrow(access)

    def return_to(self, channel: Channel, aliases: Mapping[int, Mapping[str, str]]) -> None:
        """Guards the earlier instance again, since the new one failed."""
        self._channel, self.aliases = channel, dict(aliases)

    @property
    def is_busy(self) -> bool:
        return not all(permit.is_background for permit in self._under_way)

    def carry(self, request: messages.SnapshotRequest, *, may_idle: bool = False) -> Stream:
        """For one step of a snapshot, a restore or a pause, which is recorded as a whole."""
        return self._send(request, may_idle=may_idle)

    def permit_to_read(self, path: str, bundle: messages.Bundle | None = None) -> Permit:
        """For keeping a project's changes on the host's disk, which happens too often to be recorded."""
        action = Action(requests=[bundle] if bundle else [], reads_under=path)
        return Permit(self, new_id(), action, _encoded(action), Screened(""))

    def hold(self) -> None:
        """Until release(), every action waits, unless a person does it or it only sets the lifetime."""
        self._released = self._released or asyncio.Event()

    def release(self) -> None:
        if self._released:
            self._released.set()
        self._released = None

    async def usage(self) -> messages.Measurement:
        """It changes nothing and shows nothing of the agent's, so it is not recorded."""
        return await self._send(messages.Measure()).reply(messages.Measurement)

    async def close(self, closed: SandboxClosed) -> None:
        self.release()
        for question in self._questions:
            question.cancel()
        if self._proxy:
            await self._proxy.close()
        # An execution whose callback is stuck would otherwise get no outcome before the process exits.
        for permit in [each for each in self._under_way if each.output_so_far]:
            await permit._end(closed)
        await self.trail.record_afterwards("closed", self.trail.id, {"reason": closed.reason, "detail": closed.detail})

    def forget_aliases(self, kernel: int) -> None:
        """The kernel that held those names is gone."""
        self.aliases.pop(kernel, None)

    async def is_folder(self, path: str) -> bool:
        """For planning an action, before there is one to admit."""
        try:
            return (await self._locate(path, follow=True)).is_folder
        except FileError:
            return False

    async def find_server(self, dials: Sequence[messages.Dial]) -> Stream | None:
        """Also for planning an action, so that a port where nothing listens leaves no record."""
        for host, port in dials:
            if stream := await self._dial_inside(host, port):
                return stream
        return None

    async def _wait_for_turn(self, action: Action) -> None:
        is_held = not action.by and [type(each) for each in action.requests] != [messages.Expire]
        while self._released and is_held and not self._channel.closed:
            await self._released.wait()
        await self._wake()

    async def _seek_approval(
        self, action_id: str, action: Action, screened: Screened, flagged: list[Finding]
    ) -> Decision:
        kind = _APPROVAL_KINDS[action.kind]
        if granted := self._grant_of(rules := approval.rules_of(kind, flagged)):
            return granted
        # Recorded first, so that a question that is never answered still leaves a trace.
        await self.trail.record_action(action_id, action, screened, None)
        request = ApprovalRequest(
            id=action_id,
            kind=kind,
            code=screened.text,
            findings=list(screened.findings),
            details=_details_for_a_person(action, screened),
            sandbox_id=self.trail.sandbox_id,
            metadata=copy.deepcopy(self.trail.metadata),
        )
        decision = self._grant_of(rules) or await self._ask(request, rules)
        if decision.allow and decision.scope == "sandbox":
            for rule in approval.grantable(rules):
                self._granted.setdefault(rule, decision)
            for question in [each for each, its_rules in self._questions.items() if self._grant_of(its_rules)]:
                question.cancel()
        return decision

    def _grant_of(self, rules: set[str]) -> Decision | None:
        if not rules <= self._granted.keys():
            return None
        people = sorted({str(self._granted[rule].by) for rule in rules})
        return Decision(True, people[0], f"approved earlier for this sandbox by {', '.join(people)}", "sandbox")

    async def _ask(self, request: ApprovalRequest, rules: set[str]) -> Decision:
        question = asyncio.create_task(approval.ask(self._approver, request, self._policy.approval_timeout))
        self._questions[question] = rules
        try:
            return await question
        except asyncio.CancelledError as cancelled:
            is_withdrawn = self._channel.closed or ((task := asyncio.current_task()) and task.cancelling())
            if not is_withdrawn and (granted := self._grant_of(rules)):
                return granted
            await self.trail.record_outcome(request.id, self._channel.closed or cancelled)
            if self._channel.closed:
                raise self._channel.closed.again() from None
            raise
        finally:
            del self._questions[question]

    async def _locate(self, path: str, follow: bool, content: str | None = None) -> messages.Location:
        await self._wake()  # it may have paused since the screening began
        return await self._send(messages.Locate(path, follow, content)).reply(messages.Location, path)

    def _send(self, request: _Unrecorded, *, may_idle: bool = False) -> Stream:
        return self._channel.open(wire.encode(request), may_idle=may_idle)

    def _serve_connection(self, stream: Stream, request: messages.Connect) -> None:
        if self._proxy is None:
            from stockade.gate.network import proxy  # most sandboxes never need it

            self._proxy = proxy.Proxy(
                self._policy,
                self.access,
                self.trail,
                self._spent,
                self._note_denial,
                self._dial_inside,
                self._ask_about_host,
            )
        self._proxy.serve(stream, request, self._caller)

    async def _ask_about_host(self, target: Target) -> Decision:
        """One at a time, since a client opens several connections at once and one answer may cover them all."""
        async with self._asking_about_hosts:
            if earlier := self._granted.get(what := f"{approval.HOST_GRANT}{target}"):
                return earlier
            access, action_id = self.access, new_id()
            await self.trail.record(
                "question", action_id, {"action": "connection", "code": what, "metadata": self.trail.metadata}
            )
            metadata = copy.deepcopy(self.trail.metadata)
            request = ApprovalRequest(
                id=action_id,
                kind="connection",
                code=what,
                findings=[],
                details=target._asdict(),
                sandbox_id=self.trail.sandbox_id,
                metadata=metadata,
            )
            decision = await self._ask(request, {what})
            answer = {"allow": decision.allow, "reason": decision.reason, "scope": decision.scope}
            await self.trail.record("control", action_id, {"code": what, "decision": answer}, str(decision.by))
            if decision.allow and decision.scope == "sandbox" and access is self.access:
                self._granted[what] = decision
            return decision

    def _note_denial(self, denial: Denial) -> None:
        """A connection does not say which execution made it, so each one under way is told."""
        for permit in self._under_way:
            permit.note(denial)

    async def _dial_inside(self, host: str, port: int) -> Stream | None:
        stream = self._send(messages.Dial(host, port), may_idle=True)
        try:
            if await stream.receive():
                return stream
            await stream.reply(messages.Done)
        except (FileError, SandboxClosed):
            pass
        except asyncio.CancelledError:
            stream.cancel()
            raise
        return None


def _encoded(action: Action) -> _Judged:
    return {id(request): (request, wire.encode(request)) for request in action.requests}


def _details_for_a_person(action: Action, screened: Screened) -> dict[str, Any]:
    shown = ("language", "cwd", "args", "path")
    details: dict[str, Any] = {name: action.details[name] for name in shown if name in action.details}
    if action.env:
        details["env"] = {name: screened.env_as_code.get(name, MASK) for name in action.env}
    return copy.deepcopy(details)


def _listed(findings: list[Finding]) -> str:
    more = ", and more" if len(findings) > _FINDINGS_IN_MESSAGE else ""
    return f"Flagged: {'; '.join(map(str, findings[:_FINDINGS_IN_MESSAGE]))}{more}."


def _denial_text(decision: Decision, flagged: list[Finding]) -> str:
    who = "Not approved" if decision.by == POLICY else f"Denied by {decision.by}"
    why = f": {decision.reason.rstrip('.')}." if decision.reason else "."
    return f"{who}{why} " + (_listed(flagged) if flagged else 'The policy\'s `review` rule is "always".')
