"""How the page's files are served. These tests need no browser."""

import re
from pathlib import Path

from rwkv7 import web

FOLDER = Path(web.__file__).parent


def test_every_file_that_the_page_names_is_served_and_no_other_exists(http):
    kinds = {"js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}
    waiting, seen = re.findall(r'"web/(.+?)"', http.get("/").text), set()
    while waiting:
        if (name := waiting.pop()) not in seen:
            seen.add(name)
            response = http.get(f"/web/{name}")
            assert response.headers["content-type"].startswith(kinds[name.rpartition(".")[2]])
            waiting += re.findall(r'from "\./(.+?)"', response.text)
    assert seen == {file.name for file in FOLDER.iterdir() if file.suffix[1:] in kinds}


def test_nothing_else_is_served(http):
    for name in ("__init__.py", "missing.js", "..%2Fllm.py"):
        assert http.get(f"/web/{name}").status_code == 404


def test_a_browser_checks_its_copy_each_time(http):
    headers = http.get("/web/main.js").headers
    assert headers["cache-control"] == "no-cache"
    assert http.get("/web/main.js", headers={"if-none-match": headers["etag"]}).status_code == 304
    assert http.get("/web/api.js", headers={"if-none-match": headers["etag"]}).status_code == 200
