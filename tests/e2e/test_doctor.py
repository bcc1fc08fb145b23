"""`ftctl doctor`, which runs a trial job."""

from support.harness import FTCTL


def test_doctor_says_whose_launcher_is_on_the_path(job):
    job.write("bin/ft_launcher", "#!/bin/python\nfrom nvidia_resiliency_ext.fault_tolerance.launcher import main")
    (job.folder / "bin" / "ft_launcher").chmod(0o755)
    job.env["PATH"] = f"{job.folder / 'bin'}:{job.env['PATH']}"
    report = job.execute(*FTCTL, "doctor").finish(1).stdout
    assert "ft_launcher is nvidia-resiliency-ext's" in report
    assert report.count("resumes exactly") == 3
    assert "was restarted warm" in report and "it reads a process's native frames" in report
