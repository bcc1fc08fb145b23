"""Release 08153d1 ran it as `--rdzv-id 1 older.py fit` and `--rdzv-id 2 older.py train`, for data/adapters-08153d1."""

import signal
import sys

if sys.argv[1] == "fit":
    import lightning as L

    from support.lightning_fits import Model, Stop, make_trainer

    L.seed_everything(1)
    make_trainer(".", [Stop(5)]).fit(Model())
else:
    from support.hf_trainings import Meddler, make_trainer

    make_trainer(
        "out", lambda *at: at == ("step", 4) and signal.raise_signal(signal.SIGTERM), callbacks=[Meddler()]
    ).train()
