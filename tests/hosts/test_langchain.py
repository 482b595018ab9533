import json

from langchain_aws.llms.sagemaker_endpoint import LLMContentHandler, SagemakerEndpoint

from support.names import SMOL, S
from support.oracle import oracle


class Handler(LLMContentHandler):
    content_type = accepts = "application/json"

    def transform_input(self, prompt, model_kwargs):
        return json.dumps({"inputs": prompt, "parameters": model_kwargs}).encode()

    def transform_output(self, output):
        return json.load(output)["generated_text"]


class StreamHandler(Handler):
    def transform_input(self, prompt, model_kwargs):
        return json.dumps({"inputs": prompt, "parameters": model_kwargs, "stream": True}).encode()

    def transform_output(self, output):
        return json.loads(output)["token"]["text"]


def test_the_sagemaker_endpoint_class(server):
    options = {"endpoint_name": "any", "client": server.runtime()}
    options["model_kwargs"] = {"max_new_tokens": 6}
    alone = oracle(SMOL).text(S, max_new_tokens=6)
    assert SagemakerEndpoint(content_handler=Handler(), **options).invoke(S) == alone
    pieces = SagemakerEndpoint(content_handler=StreamHandler(), streaming=True, **options).stream(S)
    assert "".join(pieces) == alone
