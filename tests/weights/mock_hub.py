"""A hub that serves folders to the real client, through a transport that opens no socket."""

import hashlib
import importlib
import re
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants

# The HTTP library that the client is built on: httpx, or httpx2 from huggingface_hub 2 on.
httpx = importlib.import_module(type(huggingface_hub.get_session()).__module__.partition(".")[0])


class MockHub:
    """`repos` maps (repository, branch) to a folder. `downloaded` has the weight files that were sent whole."""

    def __init__(self, cache, monkeypatch):
        self.repos, self.downloaded, self.ranged_bytes, self.monkeypatch = {}, {}, 0, monkeypatch
        self.history, self.branch_lookups, self.gated = [], 0, False
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        huggingface_hub.close_session()
        monkeypatch.setattr("huggingface_hub.utils._http._GLOBAL_CLIENT_FACTORY", self.client)

    def client(self):
        return httpx.Client(transport=httpx.MockTransport(self.answer), follow_redirects=True)

    def commit(self, repo, folder):
        """Move `main` to this folder, and return the commit's hash. Earlier commits can still be read."""
        self.repos[repo, "main"] = folder
        self.history.append((repo, folder))
        return commit_of(repo, folder)

    def go_offline(self):
        self.monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def answer(self, request):
        if constants.HF_HUB_OFFLINE:
            raise huggingface_hub.errors.OfflineModeIsEnabled("Offline.")
        pattern = r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        match = re.fullmatch(pattern, request.url.path)
        if match is None or not any(repo == match[1] for repo, _ in self.repos):
            return httpx.Response(404, headers={"X-Error-Code": "RepoNotFound"})
        repo, action, revision, path = match.groups()
        self.branch_lookups += (revision or "main") == "main"
        if self.gated and action == "resolve":
            said = "Access to this model is restricted. Visit the page to ask for access."
            return httpx.Response(403, headers={"X-Error-Code": "GatedRepo", "X-Error-Message": said})
        for (name, branch), folder in [*self.repos.items(), *(((name, None), old) for name, old in self.history)]:
            commit = commit_of(name, folder)
            if name == repo and (revision or "main") in (branch, commit):
                if action == "resolve":
                    return self.send(request, folder / path, f"{repo}/{path}", commit)
                return self.list(request, repo, folder, path or "", commit, as_tree=action == "tree")
        return httpx.Response(404, headers={"X-Error-Code": "RevisionNotFound"})

    def list(self, request, repo, folder, path, commit, as_tree):
        files = []
        for file in sorted(file for file in (folder / path).rglob("*") if file.is_file()):
            name, size, digest = file.relative_to(folder).as_posix(), file.stat().st_size, etag(file)
            lfs = {"size": size, "oid": digest, "sha256": digest, "pointerSize": 1} if len(digest) == 64 else None
            entry = {"type": "file", "path": name, "rfilename": name, "size": size, "lfs": lfs}
            files.append(entry | {"oid": digest[:40], "blobId": digest[:40]})
        return httpx.Response(200, json=files if as_tree else {"id": repo, "sha": commit, "siblings": files})

    def send(self, request, file, name, commit):
        headers = {"X-Repo-Commit": commit}
        if not file.is_file():
            return httpx.Response(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        data, headers["ETag"] = file.read_bytes(), etag(file)
        if request.method == "HEAD":
            return httpx.Response(200, headers=headers | {"Content-Length": str(len(data))})
        if "Range" in request.headers:
            start, end = map(int, re.findall(r"\d+", request.headers["Range"]))
            self.ranged_bytes += len(data[start : end + 1])
            return httpx.Response(206, headers=headers, content=data[start : end + 1])
        if file.suffix == ".safetensors":
            self.downloaded[name] = len(data)
        return httpx.Response(200, headers=headers, content=data)


def commit_of(repo, folder):
    return hashlib.sha1(f"{repo}@{folder}".encode()).hexdigest()


def etag(file: Path):
    return hashlib.new("sha256" if file.suffix == ".safetensors" else "sha1", file.read_bytes()).hexdigest()
