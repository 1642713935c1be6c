"""Collects and scores a layout's or an endpoint's answers."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from msgspec import structs

from deploy.launch import check_machine, launched
from harness.mlperf import accuracy
from harness.mlperf.accuracy import Accuracy, Reference
from harness.mlperf.accuracy_log import answers_of, read_accuracy_log
from harness.mlperf.endpoint import Endpoint
from harness.mlperf.progress import Say
from harness.mlperf.trial import TrialOptions, connect
from harness.resolve import localize
from harness.sweep.deployment import Groups, deployment_of, streams_to_fill
from harness.workload.workload import Workload
from splitserve.config.layout import Layout, Pool, Role
from splitserve.config.spec import Spec
from splitserve.errors import BadInput
from splitserve.files import to_json
from splitserve.output_folder import OutputFolder, unused_path

_NO_IDS = "TEST06 checks token ids, and the endpoint gives none."


@dataclass(frozen=True, kw_only=True)
class AccuracyRun:
    spec: Spec
    workload: Workload
    out: OutputFolder
    scores: bool
    test06: bool
    reference: Reference | None
    target: float | None
    max_streams: int | None
    stall_s: float | None
    say: Say

    def of_endpoint(self, endpoint: Endpoint) -> Accuracy:
        if not (self.scores or endpoint.gives_ids):
            raise BadInput(_NO_IDS)
        run = replace(self, test06=self.test06 and endpoint.gives_ids)
        run._collect(endpoint, self._options(256))
        return run._judge(None, self.reference, () if run.test06 == self.test06 else (_NO_IDS,))

    def of_layout(self, layout: Layout, groups: Groups) -> Accuracy:
        spec, reference = self.spec, self.reference
        with self._serving(layout, groups) as (endpoint, options):
            self._collect(endpoint, options)
        if self.scores and not (reference or self.workload.official) and layout.prefill:
            shape = layout.decode.shape(spec.device)
            count = layout.num_devices // shape.num_devices
            aggregated = Layout(None, Pool.of(Role.AGGREGATED, count, shape))
            with self._serving(aggregated, None) as (endpoint, options):
                self.say(f"Answering {len(self.workload):,} samples, for the reference")
                self._run(endpoint, options, accuracy.REFERENCE_FOLDER)
            reference = Reference(str(aggregated), self._answers(accuracy.REFERENCE_FOLDER), spec)
        return self._judge(layout, reference, ())

    @contextmanager
    def _serving(self, layout: Layout, groups: Groups) -> Iterator[tuple[Endpoint, TrialOptions]]:
        deployment = deployment_of(self.spec, layout, self.workload, groups)
        check_machine(deployment)
        deployment = localize(deployment)
        self.say(f"Starting {layout}")
        with launched(
            deployment, unused_path(self.out.path, "launch"), progress=self.say
        ) as running:
            try:
                yield connect(running.url, self.spec), self._options(streams_to_fill(deployment))
            finally:
                running.check()  # a dead worker's own error says more than a broken stream

    def _options(self, usual_streams: int) -> TrialOptions:
        return TrialOptions(max_streams=self.max_streams or usual_streams, stall_s=self.stall_s)

    def _collect(self, endpoint: Endpoint, options: TrialOptions) -> None:
        # An earlier verdict must not stay beside the new logs.
        for name in (accuracy.ACCURACY_RECORD, *accuracy.files_in(accuracy.TEST06_FOLDER)):
            self.out.remove(name)
        if self.scores:
            self.say(f"Answering {len(self.workload):,} samples")
            self._run(endpoint, options, accuracy.ACCURACY_FOLDER)
        if self.test06:
            self.say("Running TEST06")
            self._run(endpoint, options, accuracy.TEST06_FOLDER)

    def _run(self, endpoint: Endpoint, options: TrialOptions, subfolder: str) -> None:
        accuracy.collect(endpoint, self.spec, self.workload, self.out, subfolder, options, self.say)

    def _answers(self, subfolder: str) -> accuracy.Answers:
        return answers_of(read_accuracy_log(self.out.path / subfolder, "int32"))

    def _judge(
        self, layout: Layout | None, reference: Reference | None, notes: tuple[str, ...]
    ) -> Accuracy:
        spec, result = self.spec, Accuracy(spec=self.spec, workload_digest=self.workload.digest)
        if self.scores:
            answers = self._answers(accuracy.ACCURACY_FOLDER)
            self.say("Scoring")
            result = accuracy.judge_answers(
                spec, self.workload, answers, reference, self.target, launched=layout is not None
            )
            assert result.scores
            name = f"{accuracy.ACCURACY_FOLDER}/{accuracy.SCORES_FILE}"
            self.out.write(name, accuracy.scores_text(result.scores))
        if self.test06:
            test06 = accuracy.verify_folder(spec, self.out)
            result = accuracy.with_test06(result, test06)
        result = structs.replace(
            result, layout=str(layout) if layout else None, notes=result.notes + notes
        )
        self.out.write(accuracy.ACCURACY_RECORD, to_json(result))
        return result
