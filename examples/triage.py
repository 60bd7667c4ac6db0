"""Route support tickets with three typed questions, all answered in one pass.

python examples/triage.py [MODEL]
"""

import sys

import mlx_dgemma

MODEL = "mlx-community/diffusiongemma-26B-A4B-it-4bit"
QUESTIONS = {
    "team": {
        "type": "choice",
        "instructions": "Which team should answer?",
        "criteria": {"billing": "Invoices and refunds", "technical": "Faults and outages", "other": None},
    },
    "urgent": {"type": "noul", "instructions": "Does it need an answer today?"},
    "anger": {"type": "score", "instructions": "How angry is the writer?", "criteria": ["calm", "annoyed", "furious"]},
}
TICKETS = [
    "You took the fee twice. Send it back today, or I will call my bank!",
    "The export button does nothing in Safari. No hurry.",
    {"subject": "Thanks", "body": "The new release is lovely."},
]


def main(path: str = MODEL) -> None:
    model, tokenizer = mlx_dgemma.load(path)
    for number, decision in enumerate(mlx_dgemma.batch_decide(model, tokenizer, TICKETS, QUESTIONS), 1):
        team, urgent, anger = decision.answers.values()
        is_clear = team.coverage > 0.5 and team.confidence > 0.8  # `mlx-dgemma calibrate` finds a threshold from data
        route = team.choice if is_clear else "a person"
        print(
            f"Ticket {number} goes to {route}: urgent {urgent.probabilities['true']:.2f}, anger {anger.score:.1f} of 2"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
