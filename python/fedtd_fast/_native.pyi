# Kernels are reached by name, through ops._extension.call.
targets: dict[str, int]

class Context:
    def __init__(self, target: int, threads: int, device: int, stream: int, /) -> None: ...
