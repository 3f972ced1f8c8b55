from koordui.sandbox.resources import manifest
from tests.people import API
from tests.stack import eventually, refusal_of_probe

QUOTAS = f"{API}/quotas/"


def stored(kube, name, namespace="default"):
    return kube.get("ElasticQuota", name, namespace)


def cpu(kube, name, side="min"):
    return stored(kube, name)["spec"][side]["cpu"]


def names(kube):
    return {item["metadata"]["name"] for item in kube.list("ElasticQuota")}


def codes(response):
    return [(error["code"], error["field"]) for error in response.json()["errors"]]


def update(name, **fields):
    return {"kind": "quota", "action": "update", "name": name, "fields": fields}


def create(name, **fields):
    return {"kind": "quota", "action": "create", "name": name, "fields": fields}


def delete(name, **options):
    return {"kind": "quota", "action": "delete", "name": name, **options}


def change(client, *operations, query=""):
    return client.post(f"{API}/changes/?{query}", {"operations": operations}, format="json")


def admit_only(kube, expression, message):
    """Have the API server refuse quotas that fail a CEL expression, and wait until it does."""
    rule = {
        "apiGroups": ["scheduling.sigs.k8s.io"],
        "apiVersions": ["*"],
        "operations": ["CREATE", "UPDATE"],
        "resources": ["elasticquotas"],
    }
    validations = [{"expression": f"object.metadata.name != 'probe' && ({expression})", "message": message}]
    policy = {"matchConstraints": {"resourceRules": [rule]}, "validations": validations}
    kube.create(manifest("ValidatingAdmissionPolicy", "gate", spec=policy))
    binding = {"policyName": "gate", "validationActions": ["Deny"]}
    kube.create(manifest("ValidatingAdmissionPolicyBinding", "gate", spec=binding))
    eventually(lambda: message in refusal_of_probe(kube))
