"""The one use of OpenVINO's private interface, and the reason for the tight bound on its version."""

import openvino as ov
from openvino._offline_transformations import paged_attention_transformation


def put_on_paged_attention(graph: ov.Model) -> None:
    paged_attention_transformation(graph)
