"""Seeded sequences of edits, phase changes, locks and kills end with the labels of a simple reference model."""

import json
import random
from contextlib import suppress
from http.client import HTTPConnection
from itertools import groupby

import pytest
from reviewing import SIMULATE_TABLE_LOCKS, ReviewServer, read_rows, wait_until, write_recording

pytestmark = pytest.mark.xdist_group("review-property")
VIDEOS, DURATION, UNLABELLED = ("ash", "beech"), 30, "unlabelled"
# Every table counts as large, so that kills also fall between a commit and its export.
DEFER_EXPORTS = "import surgnb.review.project\nsurgnb.review.project.MAX_SMALL_TABLE_SIZE = 0"


def to_segments(phase_ids):
    """Convert a phase for each second to unreviewed segments."""
    runs = [(phase, [index for index, _ in run]) for phase, run in groupby(enumerate(phase_ids), lambda item: item[1])]
    return [[phase, indices[0], indices[-1] + 1, False] for phase, indices in runs if phase != UNLABELLED]


class ReferenceModel:
    """A phase id for each second of each video, and the name of each id."""

    def __init__(self, names):
        self.names, self.replacements, self.undo_stack = {name: name for name in names}, {}, []
        self.labels = {video: [UNLABELLED] * DURATION for video in VIDEOS}
        self.versions = {video: [] for video in VIDEOS}

    def resolve_ids(self, phase_ids):
        while any(phase in self.replacements for phase in phase_ids):
            phase_ids = [self.replacements.get(phase, phase) for phase in phase_ids]
        return phase_ids

    def set_labels(self, video, phase_ids):
        if phase_ids != self.labels[video]:
            self.labels[video] = phase_ids
            self.versions[video].append(phase_ids)

    def apply_edit(self, video, base, edited):
        triples = zip(self.resolve_ids(base), self.resolve_ids(edited), self.labels[video], strict=True)
        self.set_labels(video, [current if old == new else new for old, new, current in triples])

    def change_phases(self, names, replacements):
        before, state = dict(self.labels), (self.names, self.replacements)
        self.names, self.replacements = names, self.replacements | replacements
        for video in VIDEOS:
            self.set_labels(video, self.resolve_ids(self.labels[video]))
        self.undo_stack.append((state, before, dict(self.labels)))

    def undo_phase_change(self):
        (self.names, self.replacements), before, after = self.undo_stack.pop()
        for video in VIDEOS:
            triples = zip(before[video], after[video], self.labels[video], strict=True)
            self.set_labels(video, [old if current == new else current for old, new, current in triples])


class Simulation:
    """Two tabs and a server. Each tab has its own, possibly stale, labels and its own undo stack."""

    def __init__(self, directory, seed):
        self.rng, self.output_directory, self.requests = random.Random(seed), directory / "labels", []
        self.setup = SIMULATE_TABLE_LOCKS + DEFER_EXPORTS * (seed % 2)
        self.model, self.name_count = ReferenceModel("ABCDE"), 0
        self.tabs = [{video: [[UNLABELLED] * DURATION] for video in VIDEOS} for _ in range(2)]
        paths = [write_recording(directory / f"{video}.mp4", index) for index, video in enumerate(VIDEOS)]
        self.server = ReviewServer(*paths, "--out", self.output_directory, "--phases", "A,B,C,D,E", setup=self.setup)

    def post_json(self, name, **body):
        response = self.server.post_json(name, **body)
        assert not isinstance(response, dict) or "error" not in response, response

    def is_rebased_move(self, video, base, edited):
        """Return whether this could be two tabs moving one boundary, which test_review_storage.py covers."""
        old, new = (to_segments(self.model.resolve_ids(phase_ids)) for phase_ids in (base, edited))
        return self.model.resolve_ids(base) != self.model.labels[video] and [row[0] for row in old] == [
            row[0] for row in new
        ]

    def send_random_edit(self, kill=False):
        video, action = self.rng.choice(VIDEOS), self.rng.choice(["relabel", "relabel", "relabel", "undo", "restore"])
        stack = self.rng.choice(self.tabs)[video]
        base = stack[-1]
        if action == "undo" and len(stack) > 1:
            edited, next_stack = stack[-2], stack[:-1]
        elif action == "restore" and self.model.versions[video]:
            page = self.server.get_json("versions", video=video)["versions"]
            edited = self.model.resolve_ids(self.model.versions[video][-1 - (index := self.rng.randrange(len(page)))])
            assert page[index]["value"] == to_segments(edited)
            next_stack = [*stack, edited]
        else:
            start, end = sorted(self.rng.sample(range(DURATION + 1), 2))
            edited = base[:start] + [self.rng.choice([*self.model.names, UNLABELLED])] * (end - start) + base[end:]
            next_stack = [*stack, edited]
        if not self.is_rebased_move(video, base, edited):
            stack[:] = next_stack
            self.model.apply_edit(video, base, edited)
            edit = {"video": video, "base": to_segments(base), "segments": to_segments(edited)}
            self.requests.append(edit | {"id": str(len(self.requests))})
        if kill:
            self.kill_during_request()
        if self.requests:
            self.post_json("edit", **self.requests[-1])

    def kill_during_request(self):
        """Kill the server with the latest edit in flight or just answered, and start it again."""
        connection = HTTPConnection("127.0.0.1", self.server.port, timeout=60)
        connection.request("POST", f"{self.server.path}api/edit", json.dumps(self.requests[-1]))
        connection.sock.settimeout(self.rng.choice([0.001, 0.005, 0.02, 60]))
        with suppress(TimeoutError):
            connection.getresponse()
        self.server.__exit__()
        connection.close()
        self.server = ReviewServer("--out", self.output_directory, setup=self.setup)

    def resend_requests(self):
        for request in self.requests[self.rng.randrange(len(self.requests) + 1) :][:3]:
            self.post_json("edit", **request)

    def refresh_tab(self):
        video = self.rng.choice(VIDEOS)
        assert self.server.get_json("cohort", video=video)["operations"][0]["segments"] == to_segments(
            self.model.labels[video]
        )
        self.rng.choice(self.tabs)[video][:] = [self.model.labels[video]]

    def change_phases(self):
        names, replacements = dict(self.model.names), {}
        first, second = self.rng.sample(list(names), 2)
        action = self.rng.choice(["rename", "swap", "move", "merge", "delete", "undo"][:: 1 if len(names) > 2 else 5])
        if action == "undo":
            if self.model.undo_stack:
                self.model.undo_phase_change()
                self.post_json("undo_phases")
            return
        self.name_count += 1
        if action == "rename":
            names[first] = f"Name {self.name_count}"
        elif action == "swap":
            names[first], names[second] = names[second], names[first]
        elif action == "move":
            names = dict(reversed(names.items()))
        else:
            replacements[first] = second if action == "merge" else UNLABELLED
            del names[first]
        self.post_json("phases", base=[*self.model.names.items()], entries=[*names.items()], replacements=replacements)
        self.model.change_phases(names, replacements)

    def toggle_lock(self):
        lock_path = self.output_directory / "phases.csv.lock"
        lock_path.unlink() if lock_path.exists() else lock_path.touch()


@pytest.mark.parametrize("seed", range(2))
def test_random_session_matches_the_reference_model(tmp_path, seed):
    simulation = Simulation(tmp_path, seed)
    actions = [
        simulation.send_random_edit,
        simulation.resend_requests,
        simulation.refresh_tab,
        simulation.change_phases,
        simulation.toggle_lock,
    ]
    try:
        for step in range(1, 201):
            simulation.send_random_edit(kill=True) if step % 60 == 0 else simulation.rng.choices(
                actions, [10, 2, 3, 3, 1]
            )[0]()
        (simulation.output_directory / "phases.csv.lock").unlink(missing_ok=True)
        model, state = simulation.model, simulation.server.get_json("cohort")
        assert not state["reverted_videos"]
        assert [(phase["id"], phase["name"]) for phase in state["phases"]] == list(model.names.items())
        for video in VIDEOS:
            expected = [(model.names[phase], *rest) for phase, *rest in to_segments(model.labels[video])]
            wait_until(
                lambda video=video, expected=expected: read_rows(simulation.output_directory, video) == expected, 60
            )
            pages = [simulation.server.get_json("versions", video=video)]
            while pages[-1]["has_more"]:
                pages.append(
                    simulation.server.get_json("versions", video=video, before=pages[-1]["versions"][-1]["number"])
                )
            actual = [version["value"] for page in pages for version in page["versions"]]
            assert actual == [
                to_segments(model.resolve_ids(phase_ids)) for phase_ids in reversed(model.versions[video])
            ]
    finally:
        simulation.server.__exit__()
