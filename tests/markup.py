"""Strings that look like HTML, which every report must escape."""

SCRIPT_MARKUP = "<script>document.title='ran'</script>"
MARKUP_LABEL = "<b>bad</b>"
MARKUP_NAME = "<img src=x>"
