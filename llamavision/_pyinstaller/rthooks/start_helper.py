"""Runs in a frozen app before the app's own script, so that the app's executable can serve as a helper."""

import sys

vars(sys)["_llamavision_helper_flag"] = "--llamavision-helper"
if sys.argv[1:2] == ["--llamavision-helper"]:
    from llamavision._isolation import become_helper

    become_helper(*sys.argv[2:])
    sys.exit()
