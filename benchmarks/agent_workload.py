"""Three made-up agents: their tools, their users' tasks, and what the tools return.

All of it is model-written. Only the prompts are made here: the answers are the target's.
"""

import json
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

_FIRST = "Ana Ben Chloe Dev Elif Femi Goran Hana Ivan Jun Kira Luis Mara Noor Omar Priya"
_LAST = "Adams Baker Costa Diaz Evans Fischer Gupta Haddad Ito Jones Kim Lopez Meyer Novak"
_WORDS = {
    "city": "Leeds|Porto|Austin|Lyon|Osaka|Denver|Ghent|Perth|Turin|Quebec|Malmo|Pune",
    "item": "desk lamp|kettle|rain jacket|keyboard|yoga mat|backpack|blender|monitor arm|tent",
    "fault": "arrived broken|is the wrong size|never came|stopped working|is the wrong colour",
    "state": "shipped|being packed|delivered|held at customs|out for delivery",
    "service": "billing|search|checkout|auth|mailer|inventory|thumbnails|reports|scheduler",
    "error": "connection refused|out of memory|disk is full|request timed out|permission denied",
    "stage": "staging|production|canary",
    "table": "orders|customers|invoices|shipments|refunds|subscriptions",
    "month": "January|February|March|April|May|June|July|August|September|October|November",
    "chart": "bar|line|pie",
}


@dataclass(frozen=True)
class Agent:
    """An application. Tasks and results have gaps, which each episode fills in its own way."""

    name: str
    system: str
    # By name: what it does, its parameters, and its result. A parameter with # is an integer.
    tools: dict[str, tuple[str, str, Json]]
    tasks: list[str]

    def schemas(self) -> list[Json]:
        def schema(name: str, purpose: str, parameters: list[str]) -> Json:
            kinds = {
                p.strip("#"): {"type": "integer" if "#" in p else "string"} for p in parameters
            }
            body = {"type": "object", "properties": kinds, "required": list(kinds)}
            return {"name": name, "description": purpose, "parameters": body}

        return [
            {"type": "function", "function": schema(name, purpose, parameters.split())}
            for name, (purpose, parameters, _) in self.tools.items()
        ]


@dataclass(frozen=True)
class Episode:
    """One user's task, and the facts that the tools know about it."""

    agent: Agent
    task: str
    facts: Json

    def result(self, tool: str) -> str:
        shape = self.agent.tools[tool][2]
        return json.dumps({key: text.format(**self.facts) for key, text in shape.items()})


SHOP = Agent(
    "shop",
    "You are the support agent of an online shop. Use the tools, then tell the user the outcome.",
    {
        "get_order": (
            "Look up an order.",
            "order_id#",
            {"item": "{item}", "status": "{state}", "expected": "{date}"},
        ),
        "refund_order": (
            "Refund an order.",
            "order_id# reason",
            {"refund_id": "R{other}", "amount": "{amount} EUR"},
        ),
        "change_address": ("Send an order elsewhere.", "order_id# city", {"expected": "{date}"}),
        "send_email": ("Write to a customer.", "to subject body", {"message_id": "M{other}"}),
    },
    [
        "Where is order {id}?",
        "{name} asks when order {id} will arrive.",
        "Please refund order {id}, the {item} {fault}.",
        "My {item} {fault} and I want my money back. The order number is {id}.",
        "I have moved to {city}. Can you send order {id} there?",
        "Redirect order {id} to {city}.",
        "Email {email} to say that the {item} is delayed until {date}.",
        "Write to {name} at {email} and apologise that the {item} {fault}.",
    ],
)
OPS = Agent(
    "ops",
    "You are an on-call assistant for a platform team. Use the tools, then report what you found.",
    {
        "search_logs": (
            "Search a service's recent logs.",
            "service query minutes#",
            {"matches": "{count}", "latest": "{date} ERROR {error}"},
        ),
        "scale_service": (
            "Set a service's number of replicas.",
            "service environment replicas#",
            {"ready": "{few}", "rollout": "{other}"},
        ),
        "run_command": (
            "Run a shell command on a host.",
            "host command",
            {"exit_code": "0", "output": "{few}% used, {amount} GB free"},
        ),
        "open_ticket": ("Open a ticket.", "title description assignee", {"ticket": "OPS-{other}"}),
    },
    [
        "Has {service} logged '{error}' in the last {count} minutes?",
        "Users say that {service} is failing. Check its logs for errors over {count} minutes.",
        "Scale {service} in {stage} to {few} replicas.",
        "We expect a rush on {service}. Give it {few} replicas in {stage}.",
        "How much disk space is left on {service}-{few}.{stage}.internal?",
        "Check the memory use of the host {service}-{few}.",
        "Open a ticket for {name}: {service} fails with '{error}' in {stage}.",
        "{service} went down on {date} ({error}). Ask {name} to look into it, in a ticket.",
    ],
)
ANALYST = Agent(
    "analyst",
    "You are a data analyst. The tables are orders, customers, invoices, shipments, refunds and "
    "subscriptions. Each has id, customer_name, city, amount and created_at. "
    "Use the tools, then answer the question.",
    {
        "run_sql": ("Run a SQL query.", "query", {"rows": "1", "value": "{other}"}),
        "make_chart": (
            "Draw a table's amounts.",
            "table kind title",
            {"url": "https://charts.example.com/{id}.png"},
        ),
        "export_table": (
            "Export a table's newest rows to a file.",
            "table limit# filename",
            {"written": "{count}", "size": "{amount} kB"},
        ),
        "share_report": ("Send a note to a colleague.", "email message", {"sent": "{date}"}),
    },
    [
        "How many {table} came from {city} since {date}?",
        "What is the total amount of {name}'s {table}?",
        "Find the average amount of {table} above {amount} in {city}.",
        "Draw a {chart} chart of {table} in {city} for {month}.",
        "I need the {month} {table} as a {chart} chart.",
        "Export the last {count} {table} to a CSV file.",
        "Save {count} rows of {table} for {name}.",
        "Tell {email} that {table} rose by {few}% in {month}.",
    ],
)
AGENTS = {agent.name: agent for agent in (SHOP, OPS, ANALYST)}


def episodes(agent: Agent) -> Iterator[Episode]:
    """Yields the same episodes on every run. No two have the same task."""
    rng = random.Random(agent.name)
    seen = set()
    while True:
        first, last = rng.choice(_FIRST.split()), rng.choice(_LAST.split())
        facts: Json = {name: rng.choice(words.split("|")) for name, words in _WORDS.items()}
        facts |= {"name": f"{first} {last}", "email": f"{first}.{last}@example.com".lower()}
        facts |= {"id": rng.randint(10_000, 99_999), "other": rng.randint(1000, 9999)}
        facts |= {"count": rng.randint(10, 120), "few": rng.randint(2, 40)}
        facts["amount"] = f"{rng.uniform(5, 400):.2f}"
        facts["date"] = f"2025-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}"
        if (task := rng.choice(agent.tasks).format(**facts)) not in seen:
            seen.add(task)
            yield Episode(agent, task, facts)
