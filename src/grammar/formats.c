#include "grammar/formats.h"

#include "base/size.h"

#define MONTH_AND_DAY                                                                              \
    "((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
#define FOURTH "(0[48]|[2468][048]|[13579][26])"
#define YEAR "([1-9]\\d{3}|0[1-9]\\d\\d|00[1-9]\\d|000[1-9])"
#define DATE "(" YEAR "-" MONTH_AND_DAY "|(\\d\\d" FOURTH "|" FOURTH "00)-02-29)"
#define CLOCK "([01]\\d|2[0-3]):[0-5]\\d"
#define TIME CLOCK ":[0-5]\\d(\\.\\d{1,9})?(Z|[+-]" CLOCK ")"
#define COUNT "\\d{1,12}"
#define SPAN_OF_TIME "T(" COUNT "H(" COUNT "M(" COUNT "S)?)?|" COUNT "M(" COUNT "S)?|" COUNT "S)"
#define SPAN_OF_DAYS "(" COUNT "Y(" COUNT "M(" COUNT "D)?)?|" COUNT "M(" COUNT "D)?|" COUNT "D)"
#define LABEL "[A-Za-z0-9]+(-+[A-Za-z0-9]+)*"
#define HOST "(" LABEL "\\.)*[A-Za-z][A-Za-z0-9]*(-+[A-Za-z0-9]+)*"
#define HOSTNAME "^(?=.{1,63}$)" HOST "$"
#define ATOM "[\\w!#$%&'*+/=?^`{|}~-]+"
#define EMAIL "^" ATOM "(\\." ATOM ")*@(" LABEL "\\.)+[A-Za-z]" LABEL "$"
#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define IPV4 "(" OCTET "\\.){3}" OCTET
#define HEX "[0-9a-fA-F]"
#define GROUP HEX "{1,4}"
#define GROUPS(most) "(" GROUP "(:" GROUP "){0," #most "})?"
#define AROUND_GAP(before, after) "|" GROUPS(before) "::" GROUPS(after)
#define IPV6                                                                                       \
    "((" GROUP ":){7}" GROUP "|::(" GROUP ":)?" IPV4                                               \
    "|::" GROUPS(6) "|" GROUPS(6) "::" AROUND_GAP(0, 5) AROUND_GAP(1, 4) AROUND_GAP(2, 3)          \
        AROUND_GAP(3, 2) AROUND_GAP(4, 1) AROUND_GAP(5, 0) ")"
#define UUID(version, variant)                                                                     \
    "^" HEX "{8}-" HEX "{4}-" version HEX "{3}-" variant HEX "{3}-" HEX "{12}$"
/* `more` lists the characters beyond ASCII that an IRI adds. */
#define IRI_LETTERS "\\u00a1-\\ud7ff"
#define URI_CHARACTER(more) "([\\w.~!$&'()*+,;=" more "-]|%" HEX "{2})"
#define PATH(more) "(/" URI_CHARACTER(":@" more) "*)*"
#define QUERY(more) "(\\?" URI_CHARACTER(":@/?" more) "*)?(#" URI_CHARACTER(":@/?" more) "*)?"
#define SERVER(more)                                                                               \
    "//(" URI_CHARACTER(":" more) "+@)?([\\w." more "-]*|\\[" IPV6 "\\])(:\\d{1,5})?" PATH(more)
#define SEGMENTS(first, more) "/?(" URI_CHARACTER(first more) "+" PATH(more) ")?"
#define URI(more) "[A-Za-z][A-Za-z0-9+.-]*:(" SERVER(more) "|" SEGMENTS(":@", more) ")" QUERY(more)
#define REFERENCE(more)                                                                            \
    "^(" URI(more) "|(" SERVER(more) "|" SEGMENTS("@", more) ")" QUERY(more) ")$"
#define POINTER "(/([^~/]|~[01])*)*"

static const struct {
    const char *name, *pattern;
} formats[] = {
    {"date", "^" DATE "$"},
    {"time", "^" TIME "$"},
    {"date-time", "^" DATE "T" TIME "$"},
    {"duration", "^P(" COUNT "W|" SPAN_OF_TIME "|" SPAN_OF_DAYS "(" SPAN_OF_TIME ")?)$"},
    {"email", EMAIL},
    {"idn-email", EMAIL},
    {"hostname", HOSTNAME},
    {"idn-hostname", HOSTNAME},
    {"ipv4", "^" IPV4 "$"},
    {"ipv6", "^" IPV6 "$"},
    {"uuid", UUID(HEX, HEX)},
    {"uuid4", UUID("4", "[89abAB]")},
    {"uri", "^" URI("") "$"},
    {"iri", "^" URI(IRI_LETTERS) "$"},
    {"uri-reference", REFERENCE("")},
    {"iri-reference", REFERENCE(IRI_LETTERS)},
    {"json-pointer", "^" POINTER "$"},
    {"relative-json-pointer", "^(0|[1-9]\\d{0,5})(#|" POINTER ")$"},
    {"regex", ""},
    {"uri-template", ""},
};

const char *format_pattern(const Value *name) {
    for (size_t i = 0; i < COUNT_OF(formats); i++) {
        if (value_is_string(name, formats[i].name)) {
            return formats[i].pattern;
        }
    }
    return NULL;
}
