"""That a reply's accepted and rejected guesses reach its usage and the metrics."""

from concurrent.futures import ThreadPoolExecutor

from scripted_engine import ScriptedEngine
from server import read_metrics, serve_scripted


def test_guesses_are_summed_over_rounds_and_choices():
    engine = ScriptedEngine()
    with ThreadPoolExecutor() as pool, serve_scripted(engine) as http:
        answer = pool.submit(http.post, "/v1/completions", json={"prompt": "a", "n": 2})
        for request_id in [engine.held.get(timeout=20) for _ in range(2)]:
            engine.send(request_id, 98, "ab", earlier_tokens=[97], guesses=(1, 3))
            engine.send(request_id, 99, "c", "length", guesses=(0, 4))
        details = answer.result(20).json()["usage"]["completion_tokens_details"]
        metrics = read_metrics(http.base_url)
    for kind, count in [("accepted", 2), ("rejected", 14)]:
        assert details[f"{kind}_prediction_tokens"] == metrics[f"rwkv7_{kind}_prediction_tokens_total"] == count
