"""Model-labelled query pairs: near matches that need different responses, and paraphrases."""

# A query, and four qualifiers that each change the correct response.
_QUALIFIED = """
What is our refund policy{}?| for EU customers| on sale items| after 30 days| for gift cards
How do I reset my password{}?| without email| on Android| as an admin| for the VPN
How much does shipping cost{}?| to Canada| overnight| for furniture| per kilogram
What is the{} tax rate?| corporate| marginal| 2019| federal
How many vacation days do I get{}?| as a contractor| in my first year| in Germany| part-time
Is ibuprofen safe{}?| for dogs| during pregnancy| with alcohol| long term
What are your opening hours{}?| on Sunday| at Christmas| in summer| for deliveries
How do I delete my{} account?| business| child's| old| test
What is the dose of paracetamol{}?| for infants| per day| for cats| by weight
Can I cancel my subscription{}?| early| for free| by phone| abroad
What is the{} price of the Pro plan?| annual| student| net| renewal
How do I export my data{}?| as CSV| automatically| to Excel| offline
What is the warranty period{}?| for batteries| in Australia| on repairs| if refurbished
Who approves expenses{}?| over $500| for interns| when my manager is away| in sales
What is the speed limit{}?| for trucks| near schools| at night| in Texas
How do I install the{} app?| desktop| beta| legacy| Linux
What is the rate limit{}?| on the free tier| per user| for uploads| in the sandbox
Do I need a visa{}?| for transit| as a student| to work| for China
What is the notice period{}?| during probation| for managers| for tenants| by law
How long does delivery take{}?| by sea| to islands| at peak times| with express
What is the{} interest rate?| real| default| overdraft| introductory
How do I back up the database{}?| incrementally| while it runs| to S3| without root
Are pets allowed{}?| in the cabin| overnight| indoors| off the lead
What is the baggage allowance{}?| for infants| in business class| on domestic flights| for skis
How do I merge a branch{}?| locally| with conflicts| from a fork| in Mercurial
What does the insurance cover{}?| abroad| for dental work| after retirement| besides theft
"""

_CHANGED = """
Is .5 mg a safe dose?|Is 5 mg a safe dose?
What is (2+3)*4?|What is 2+3*4?
What is 5! in words?|What is 5 in words?
Is blood type A- rare?|Is blood type A rare?
Convert 6' to cm|Convert 6" to cm
How many watts is 5 mW?|How many watts is 5 MW?
Is 100Mb enough?|Is 100MB enough?
What does git branch -d do?|What does git branch -D do?
How do I enable two-factor login?|How do I disable two-factor login?
How do I lock my card?|How do I unlock my card?
How do I upgrade my plan?|How do I downgrade my plan?
How do I import contacts?|How do I export contacts?
How do I increase my limit?|How do I reduce my limit?
Why is my card accepted?|Why isn't my card accepted?
Can I park here?|Can't I park here?
Which plans come with support?|Which plans come without support?
Can I eat before surgery?|Can I eat after surgery?
Where is order 1006?|Where is order 1060?
What is 2.5 times 4?|What is 25 times 4?
What is 7 - 3?|What is 7 + 3?
What is the square of -3?|What is the square of 3?
Is a == b?|Is a != b?
Can I return two items?|Can I return three items?
What is $100 in yen?|What is €100 in yen?
How do I sort a list in C?|How do I sort a list in C++?
What is in plan A?|What is in plan B?
What is vitamin A for?|What is vitamin for?
What is the capital of Austria?|What is the capital of Australia?
Flights from London to Paris?|Flights from Paris to London?
How do I convert miles to kilometres?|How do I convert kilometres to miles?
Who is the manager?|Who was the manager?
When is the meeting?|Where is the meeting?
What is my address?|What is your address?
Can I sign the contract?|Should I sign the contract?
What does 无语 mean?|What does 装逼 mean?
What is our refund policy?|What are the refund rules for EU customers?
"""

_REWORDED = """
How do I cancel order 1006?|How can I cancel order 1006?
When will order 1007 arrive?|When is order 1007 going to arrive?
Where can I find invoice 1008?|Where do I find invoice 1008?
What is the status of ticket 1009?|What's the status of ticket 1009?
What does error 1011 mean?|What is the meaning of error 1011?
What is our refund policy?|what's our refund policy
How do I reset my password?|Could you please tell me how to reset my password?
Why can't I log in?|Why cannot I log in?
Which movies are showing in Paris?|What films are showing in paris?
How can I buy a ticket?|Is there a way to purchase tickets?
"""


def _parse_rows(table):
    return [line.split("|") for line in table.strip().splitlines()]


NEAR_MATCHES = [
    (query.format(""), query.format(qualifier))
    for query, *qualifiers in _parse_rows(_QUALIFIED)
    for qualifier in qualifiers
] + [tuple(row) for row in _parse_rows(_CHANGED)]
PARAPHRASES = [tuple(row) for row in _parse_rows(_REWORDED)]
