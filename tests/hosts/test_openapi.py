import subprocess
import sys

from support.servers import serving

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,"
CHECKS += "response_schema_conformance,unsupported_method"


def test_schemathesis_finds_no_fault(tiny, tmp_path):
    with serving("embedded", tiny()) as server:
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
        command += [f"--checks={CHECKS}", "--phases=fuzzing", "--max-examples=60", "--seed=1"]
        command += ["--suppress-health-check=all", "--generation-database=none"]
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert run.returncode == 0, run.stdout + run.stderr
        assert server.metric("carpool_inputs_total") > 0
        assert "Traceback" not in server.log
