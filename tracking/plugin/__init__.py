"""The asv plugin. Every use of asv's internals is in this package, which is why requirements.txt pins asv."""

import asv
from asv import util
from asv.commands import Command, asv_profiling, compare, continuous, find, publish, run
from asv.environment import ExistingEnvironment
from asv.machine import Machine
from asv.results import Results

from tracking.plugin import comparing, environment, finding, publishing, results, running
from tracking.plugin.errors import as_user_errors

ASV_VERSION = "0.6.6"


def setup() -> None:
    """asv calls this before any command."""
    if asv.__version__ != ASV_VERSION:
        raise util.UserError(f"This is asv {asv.__version__}; tracking/ needs `pip install asv=={ASV_VERSION}`.")
    util.write_json = results.write_json
    Results.get_result_value = results.get_result_value
    Machine.load = environment.load_machine
    ExistingEnvironment.run = environment.run_python
    run.Run.run = running.run
    publish.Publish.run = publishing.publish
    run.Results = results.StoredResults
    compare.Compare.run = comparing.compare
    continuous.Continuous.run = comparing.continuous
    find.Find.run = finding.find
    asv_profiling.Profile.run = running.refuse_profile
    for command in Command.__subclasses__():
        command.run_from_conf_args = as_user_errors()(command.run_from_conf_args)
