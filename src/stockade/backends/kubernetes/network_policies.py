"""Checks that the namespace's policies would cut a pod off. That they are enforced is the operator's word."""

from collections.abc import Mapping, Sequence

from stockade.backends.kubernetes.reasons import Record
from stockade.errors import BackendUnavailable

_DIRECTIONS = {"Ingress", "Egress"}


def check(policies: Sequence[Record], labels: Mapping[str, str]) -> None:
    applying = [each for each in policies if _selects(each["spec"].get("podSelector", {}), labels)]
    for policy in applying:
        # Policies add up, so a single rule anywhere is a way through.
        if any(policy["spec"].get(direction.lower()) for direction in policy["spec"]["policyTypes"]):
            raise BackendUnavailable(
                f"network_policy_enforced: the NetworkPolicy {policy['metadata']['name']!r} lets traffic in or out of "
                "sandboxes. Narrow its podSelector, or use a namespace of their own."
            )
    if {direction for policy in applying for direction in policy["spec"]["policyTypes"]} != _DIRECTIONS:
        raise BackendUnavailable(
            "network_policy_enforced: no NetworkPolicy denies sandboxes all traffic. Apply "
            "deploy/kubernetes/20-deny-all.yaml to their namespace."
        )


def _selects(selector: Record, labels: Mapping[str, str]) -> bool:
    def meets(condition: Record) -> bool:
        is_there = labels.get(condition["key"]) in condition["values"] if "values" in condition else None
        has_key = condition["key"] in labels
        answers = {"In": is_there, "NotIn": not is_there, "Exists": has_key, "DoesNotExist": not has_key}
        return bool(answers[condition["operator"]])

    has_labels = selector.get("matchLabels", {}).items() <= labels.items()
    return has_labels and all(map(meets, selector.get("matchExpressions", ())))
