from support import backends
from support.docs import printed_by


def test_the_manuals_example_runs(tmp_path):
    kubeconfig = str(backends.require("kubernetes-stock").kubeconfig)
    assert printed_by("docs/kubernetes.md", tmp_path, KUBECONFIG=kubeconfig).startswith("2 ")
