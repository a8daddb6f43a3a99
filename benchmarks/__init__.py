"""Times the library beside its peers. `python -m benchmarks --help` lists the options.

    cases -> inputs (a workload) -> contenders -> timing -> results -> report, plot

A new kind of call is one module that implements `Case` and `Workload`, and rows in cases.py.
The pieces also serve tuning scripts:

    for _, case in cases.select(["narrow"]):
        work = case.build(torch.device("cuda"))
        microseconds = timing.time_in_turns({"ours": work.ours(), "other": [...]})
"""
