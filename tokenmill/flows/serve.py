"""Long-running commands: the dashboard, and a recipe on a schedule."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

from tokenmill.digest import digest
from tokenmill.errors import TokenmillError, redact
from tokenmill.flows.server import LocalServer, announced, api_url, dashboard_port, keep_prefect_private
from tokenmill.plan.make import make_plan
from tokenmill.plan.plan import Options
from tokenmill.storage.location import Location


@contextmanager
def _dashboard(port: int | None, say: Callable[[str], None]) -> Iterator[LocalServer]:
    with closing(LocalServer(port, dashboard=True)) as server:
        server.wait_until_ready()
        with announced(server.port):
            say(f"The dashboard is at {server.url.removesuffix('/api')}")
            yield server


def run_dashboard(port: int | None, say: Callable[[str], None]) -> None:
    if running := dashboard_port():
        raise TokenmillError(f"a dashboard is already running at {api_url(running).removesuffix('/api')}.")
    say("Starting Prefect's server. Builds on this machine will use it; Ctrl-C stops it.")
    with _dashboard(port, say) as server:
        server.process.wait()
        raise server.failure()


def serve(recipe: str, cron: str, timezone: str, options: Options, say: Callable[[str], None]) -> None:
    """Each run reads the recipe afresh, in a process of its own."""
    for value in (recipe, options.output, options.cache, options.dask, *(options.overrides or {}).values()):
        if value and redact(value) != value:
            raise TokenmillError(f"{value} has credentials in it, which Prefect would store. Use the environment.")
    name = make_plan(recipe, options).loaded.name
    output, cache = (place and Location.of(place).url for place in (options.output, options.cache))
    parameters = {"recipe": Location.of(recipe).url, **vars(replace(options, output=output, cache=cache))}

    keep_prefect_private()
    from prefect import settings
    from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
    from prefect.client.schemas.schedules import CronSchedule
    from prefect.types.entrypoint import EntrypointType

    from tokenmill.flows.build import build_flow
    from tokenmill.flows.launch import check_server, few_retries
    from tokenmill.flows.schedule import ServedDeployment
    from tokenmill.tasks.dashboard import slug

    try:
        schedule = CronSchedule(cron=cron, timezone=timezone)
    except ValueError:
        raise TokenmillError(
            f'cannot schedule "{cron}" in the time zone "{timezone}". Write five fields, as in --cron "0 2 * * *" '
            "for 02:00 daily, and a zone such as UTC or Europe/Paris."
        ) from None
    with ExitStack() as stack:
        if not settings.get_current_settings().api.url:
            port = dashboard_port() or stack.enter_context(_dashboard(None, say)).port
            os.environ["PREFECT_API_URL"] = api_url(port)
            stack.enter_context(settings.temporary_settings({settings.PREFECT_API_URL: api_url(port)}))
        stack.enter_context(settings.temporary_settings(few_retries()))
        check_server()
        deployment: Any = build_flow.to_deployment(
            # Two recipes of one name must not take over each other's deployment.
            f"{slug(name)}-{digest(parameters['recipe'])[:6]}",
            schedules=[schedule],
            paused=False,  # an earlier `serve` paused it as it ended
            parameters=parameters,
            concurrency_limit=ConcurrencyLimitConfig(limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW),
            entrypoint_type=EntrypointType.MODULE_PATH,
        )
        served = ServedDeployment(deployment, say)
        say(f'Building {name} on the schedule "{cron}" ({timezone}). Ctrl-C stops it.')
        served.run_forever()
