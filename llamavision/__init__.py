"""Ask local vision-language models about pictures."""

import pkgutil

# Python started in a checkout imports this folder, which holds no compiled part. Find the installed one.
__path__ = pkgutil.extend_path(__path__, __name__)
