"""The asv plugin. Every use of asv's internals is in this package, which is why requirements.txt pins asv."""

import contextlib
from collections.abc import Iterator

import asv
from asv import util
from asv.commands import Command
from asv.commands import run as run_command
from asv.commands import show as show_command
from asv.commands.asv_profiling import Profile
from asv.commands.compare import Compare
from asv.commands.continuous import Continuous
from asv.commands.find import Find
from asv.commands.publish import Publish
from asv.commands.show import Show
from asv.environment import ExistingEnvironment
from asv.machine import Machine
from asv.results import Results

from tracking import SetupError
from tracking.plugin import compare, discovery, environment, find, publish, results, run, show
from tracking.text import quiet_on_closed_pipe, terminal_text

ASV_VERSION = "0.6.6"


def setup() -> None:
    """asv calls this before any command."""
    if asv.__version__ != ASV_VERSION:
        raise util.UserError(f"This is asv {asv.__version__}; tracking/ needs `pip install asv=={ASV_VERSION}`.")
    util.write_json = results.write_json
    Results.get_result_value = results.get_result_value
    Machine.load = environment.load_machine
    ExistingEnvironment.run = environment.run_python
    run_command.Run.run = run.run
    Publish.run = publish.publish
    run_command.Results = results.StoredResults
    run_command.Benchmarks = show_command.Benchmarks = discovery.Discovered
    Compare.run = compare.compare
    Continuous.run = compare.continuous
    Find.run = find.find
    Show._print_results = show.print_results
    Profile.run = run.refuse_profile
    for command in Command.__subclasses__():
        command.run_from_conf_args = quiet_on_closed_pipe()(as_user_errors()(command.run_from_conf_args))


@contextlib.contextmanager
def as_user_errors() -> Iterator[None]:
    """Around a whole command. Further in, asv would take a UserError for a commit that does not build."""
    try:
        yield
    except BrokenPipeError:
        raise
    except (SetupError, OSError) as error:
        raise util.UserError("\n".join(map(terminal_text, str(error).splitlines()))) from None
    except util.ProcessError as error:
        raise util.UserError(terminal_text(f"{error}: {error.stderr}")) from None
    except KeyboardInterrupt:
        raise util.UserError("Interrupted. The same command goes on from here.") from None
